"""Writes a translated recipe as a commented spec."""

import hashlib
import re
import textwrap
from collections.abc import Iterator, Mapping

from shardplan.files.importers.recipes.document import RecipeDocument
from shardplan.files.quoting import yaml_quoted
from shardplan.schemas.spec import Spec
from shardplan.schemas.spec.data import Data
from shardplan.schemas.spec.train import Train

_PLAIN = re.compile(r"[A-Za-z_./~][\w./~@=+-]*(://[\w./@-]+)?", re.ASCII)
_NOT_TEXT = re.compile(r"y|n|yes|no|on|off|true|false|null|~|\.(inf|nan|[\d_].*)", re.IGNORECASE)
_ORDERS = {"": tuple(Spec.model_fields), "data": tuple(Data.model_fields), "train": tuple(Train.model_fields)}
_CHECKSUM = re.compile(r"# Checksum of the import: (\w+)\n")
_WIDTH, _COMMENT_COLUMN = 118, 44


def _scalar(value: object) -> str:
    if isinstance(value, bool) or value is None:
        return "null" if value is None else str(value).lower()
    if isinstance(value, int | float):
        return re.sub(r"^(-?\d+)e", r"\1.0e", repr(value))  # YAML 1.1 needs the point
    text = str(value)
    return text if _PLAIN.fullmatch(text) and not _NOT_TEXT.fullmatch(text) else yaml_quoted(text)


def _flow(value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_scalar(key)}: {_flow(each)}" for key, each in value.items()) + "}"
    return "[" + ", ".join(map(_flow, value)) + "]" if isinstance(value, list) else _scalar(value)


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _lines(document: RecipeDocument, path: str, start: str, value: object) -> Iterator[tuple[str, str]]:
    """Each line with its comment, without the indent. `start` is the key and its colon, or a list's dash."""
    found = document.setting_at(path)
    comment = found[1].comment if found and found[0] == path else ""
    has_settings = bool(found and found[0].startswith(f"{path}."))
    is_short = len(_flow(value)) < _WIDTH - _COMMENT_COLUMN
    if not (value and isinstance(value, Mapping | list)) or (is_short and not has_settings):
        yield f"{start} {_flow(value)}", comment
        return
    inner = list(_entries(document, path, value))
    if start == "-" and not comment:
        yield f"- {inner[0][0]}", inner.pop(0)[1]
    else:
        yield start, comment
    yield from ((f"  {line}", remark) for line, remark in inner)


def _entries(document: RecipeDocument, path: str, section: object) -> Iterator[tuple[str, str]]:
    prefix, order = f"{path}." if path else "", _ORDERS.get(path, ())
    if isinstance(section, Mapping):
        for key in sorted(section, key=lambda key: order.index(key) if key in order else 0):
            yield from _lines(document, f"{prefix}{key}", f"{_scalar(key)}:", section[key])
    elif isinstance(section, list):
        for index, each in enumerate(section):
            yield from _lines(document, f"{prefix}{index}", "-", each)


def _checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def spec_text(document: RecipeDocument) -> str:
    warnings = [f"Note that {each.message}." for each in document.remarks if each.severity == "warning"]
    paragraphs = [
        f"Imported from the {document.peer} recipe {document.file.name}. Comments name each value's key there.",
        *([f"Left out: {', '.join(document.left_out)}."] if document.left_out else []),
        *warnings,
    ]
    header = [f"# {line}" for each in paragraphs for line in textwrap.wrap(_one_line(each), _WIDTH)]
    body = [
        f"{line:{_COMMENT_COLUMN - 2}}  # {_one_line(comment)}" if comment else line
        for line, comment in _entries(document, "", document.content)
    ]
    text = "\n".join((*header, *body, ""))
    return f"{text}# Checksum of the import: {_checksum(text)}\n"


def is_unedited_import(text: str) -> bool:
    """Whether writing over it would lose nothing that a user wrote."""
    found = _CHECKSUM.search(text)
    return found is not None and found[1] == _checksum(_CHECKSUM.sub("", text))
