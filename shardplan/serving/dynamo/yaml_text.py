"""Writes values as YAML text, in the style of their surroundings."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

# Kubernetes reads YAML 1.1, where these are not strings.
_KEYWORDS = ("y", "n", "yes", "no", "on", "off", "true", "false", "null")


def loader() -> YAML:
    return YAML(typ="safe", pure=True)


def inline(value: object) -> str:
    """The value on one line, as JSON. That is valid YAML, and keeps a JSON file JSON."""
    return json.dumps(value, ensure_ascii=False, default=str)


def scalar(value: object) -> str:
    if not isinstance(value, str):
        return inline(value)
    if re.fullmatch(r"-{0,2}[A-Za-z/][\w./=-]*", value) and value.lower() not in _KEYWORDS:
        return value
    return _single_quoted(value) if '"' in value and value.isprintable() else inline(value)


def _single_quoted(value: str) -> str:
    return "'" + value.replace("'", "''") + "'"


def block_lines(value: object) -> Iterator[str]:
    if isinstance(value, dict) and value:
        for key, item in value.items():
            if isinstance(item, dict | list) and item:
                yield f"{scalar(key)}:"
                yield from (f"  {line}" for line in block_lines(item))
            else:
                yield f"{scalar(key)}: {scalar(item)}"
    elif isinstance(value, list) and value:
        for item in value:
            first, *rest = block_lines(item)
            yield f"- {first}"
            yield from (f"  {line}" for line in rest)
    else:
        yield scalar(value)


def _block_scalar(written: str, value: str) -> str:
    """Replaces the content of a `|` or `>` scalar, and keeps its indentation and trailing blank lines."""
    header, _, body = written.partition("\n")
    content = body.rstrip()
    lines = value.rstrip("\n").split("\n")
    text = body.lstrip("\n")
    indent = " " * (len(text) - len(text.lstrip(" ")))
    if header.startswith(">") and len(lines) > 1:
        header = "|" + header[1:]
    elif header.startswith(">") and "\n" in content:
        lines = re.split(r"(?<=\S) (?=--\w)", lines[0])
    return "\n".join((header, *(indent + line if line else "" for line in lines))) + body[len(content) :]


def restyled(written: str, style: str | None, value: object, in_flow: bool) -> str:
    """The text for `value`, in the same style as the scalar `written` that it replaces, where that is possible."""
    if not isinstance(value, str) or style == '"':
        return inline(value)
    if style in ("|", ">"):
        return _block_scalar(written, value)
    if style == "'" and value.isprintable():
        return _single_quoted(value)
    if " " in value and value.isprintable():  # a shell line stays unquoted if it can
        with suppress(YAMLError):
            if loader().load(f"[{value}]" if in_flow else f"- {value}") == [value]:
                return value
    return scalar(value)
