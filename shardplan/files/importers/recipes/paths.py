"""A recipe's relative paths start at the working folder, and a spec's at its own."""

import os
import re

from shardplan.compiler.paths import seen_from
from shardplan.schemas.spec.data import HUB_PREFIX
from shardplan.schemas.spec.tokenizer import TEMPLATE_SUFFIXES

_PATH_KEYS = re.compile(r"output|data\.(eval\.|sources\.\d+\.)?path|adapter\.(\d+\.)?(init_from|file)")
_MODEL_KEYS = ("model.source", "tokenizer.source")


def is_local(name: str) -> bool:
    """Whether it is a path, and no hub id. It need not be on this machine."""
    return os.path.exists(name) or name.startswith((".", "/", "~")) or name.count("/") > 1  # noqa: PTH110 (never raises)


def _is_path(key: str, value: str) -> bool:
    if key == "tokenizer.chat_template":
        return "{" not in value and (value.endswith(TEMPLATE_SUFFIXES) or ("/" in value and is_local(value)))
    if key in _MODEL_KEYS:
        return is_local(value)
    return bool(_PATH_KEYS.fullmatch(key)) and not value.startswith(HUB_PREFIX)


def rebased(content: object, working_folder: str, key: str = "") -> object:
    """A spec's content, with its paths starting at its own folder, from which `working_folder` is the way."""
    prefix = f"{key}." if key else ""
    if isinstance(content, dict):
        return {name: rebased(each, working_folder, f"{prefix}{name}") for name, each in content.items()}
    if isinstance(content, list):
        return [rebased(each, working_folder, f"{prefix}{index}") for index, each in enumerate(content)]
    return (
        seen_from(working_folder, content)
        if isinstance(content, str) and content and _is_path(key, content)
        else content
    )
