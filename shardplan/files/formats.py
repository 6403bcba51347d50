"""Plans and lock files: the JSON documents that shardplan itself writes."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from shardplan.compiler.identity import fingerprint_of
from shardplan.compiler.verifier import RECOMPILE
from shardplan.files.text import error_in, write_text
from shardplan.files.validation import describe_errors
from shardplan.schemas import codes
from shardplan.schemas.graph import LOCK_FORMAT_VERSION, ModelLock
from shardplan.schemas.plan import PLAN_FORMAT_VERSION, Plan, ServingPlan

Record = TypeVar("Record", bound=BaseModel)


def _render(value: object, indent: str) -> str:
    """One list entry a line, so that a committed file gives a readable diff."""
    inner = indent + "  "
    if isinstance(value, dict) and value:
        entries = (f"{inner}{json.dumps(key)}: {_render(item, inner)}" for key, item in value.items())
        return "{\n" + ",\n".join(entries) + f"\n{indent}}}"
    if isinstance(value, list) and value:
        return "[\n" + ",\n".join(inner + json.dumps(item) for item in value) + f"\n{indent}]"
    return json.dumps(value)


def to_json(record: BaseModel) -> str:
    return _render(record.model_dump(mode="json"), "") + "\n"


def write_record(path: Path, record: BaseModel) -> None:
    write_text(path, to_json(record))


def as_stored(file: Path, text: str) -> Mapping[str, object] | None:
    """The content of a plan or lock file, or None for any other text."""
    if not text.lstrip().startswith("{") or '"format_version"' not in text:
        return None
    try:
        content: dict[str, object] = json.loads(text)
    except json.JSONDecodeError as error:
        raise error_in(file, codes.SYNTAX, error.msg, "write the file again", error.lineno, error.colno) from None
    except (RecursionError, ValueError):
        raise error_in(file, codes.SYNTAX, "the JSON is past the parser's limits", "write the file again") from None
    return content if "format_version" in content else None


def _check_version(file: Path, content: Mapping[str, object], readable: int) -> None:
    if content["format_version"] != readable:
        message = f"{file} has format version {content['format_version']}, and this shardplan reads {readable}"
        raise error_in(file, codes.FORMAT_VERSION, message, "upgrade shardplan")


def _validate(file: Path, content: Mapping[str, object], record: type[Record], hint: str) -> Record:
    try:
        return record.model_validate(content)
    except ValidationError as error:
        first = next(iter(describe_errors(error, content, record).values()))
        raise error_in(file, codes.INVALID_VALUE, first.message, hint) from None


def parse_plan(file: Path, content: Mapping[str, object]) -> Plan | ServingPlan:
    if content.get("kind") == "lock":
        message = f"{file} is a lock file, not a spec or a plan"
        raise error_in(file, codes.INVALID_VALUE, message, "name it as model.source in a spec")
    _check_version(file, content, PLAN_FORMAT_VERSION)
    if content.get("fingerprint") != fingerprint_of(content):
        raise error_in(file, codes.PLAN_EDITED, "the plan was changed after it was compiled", RECOMPILE)
    if content.get("kind") == "serving":
        return _validate(file, content, ServingPlan, RECOMPILE)
    return _validate(file, content, Plan, RECOMPILE)


def parse_lock(file: Path, content: Mapping[str, object]) -> ModelLock:
    _check_version(file, content, LOCK_FORMAT_VERSION)
    return _validate(file, content, ModelLock, "write the lock file again with `shardplan inspect`")
