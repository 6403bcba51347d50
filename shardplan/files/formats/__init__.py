"""Converts between the JSON files that shardplan writes and the records in memory. Nothing else does.

Plans, lock files, checkpoint records, run records and adapter descriptions share one format version. A file of an
earlier version is migrated as it is read, and stays as it is on disk.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from shardplan.compiler.identity import AnyPlan, fingerprint_of, sealed
from shardplan.compiler.verifier import RECOMPILE
from shardplan.files.formats import format_1
from shardplan.files.text import error_in, write_text
from shardplan.files.validation import describe_errors
from shardplan.schemas import codes
from shardplan.schemas.base import FORMAT_VERSION, Versioned
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.graph import ModelLock
from shardplan.schemas.plan import Plan, ServingPlan

Record = TypeVar("Record", bound=Versioned)
Content = Mapping[str, Any]

WRITTEN_BY = "written_by"
"""The key for the versions of the packages that wrote a file. It is in no record, and so in no hash."""


@cache
def _installed_versions() -> dict[str, str]:
    """Read from the packages' metadata, so that torch is not imported."""
    versions = {}
    for package in ("shardplan", "torch", "transformers"):
        with suppress(PackageNotFoundError):  # a lock file lets a plan be compiled without torch
            versions[package] = version(package)
    return versions


def _render(value: object, indent: str) -> str:
    """One list entry a line, so that a committed file gives a readable diff."""
    inner = indent + "  "
    if isinstance(value, dict) and value:
        entries = (f"{inner}{json.dumps(key)}: {_render(item, inner)}" for key, item in value.items())
        return "{\n" + ",\n".join(entries) + f"\n{indent}}}"
    if isinstance(value, list) and value:
        return "[\n" + ",\n".join(inner + json.dumps(item) for item in value) + f"\n{indent}]"
    return json.dumps(value)


def to_json(record: Versioned) -> str:
    content = {"format_version": record.format_version, WRITTEN_BY: _installed_versions()}
    return _render(content | record.model_dump(mode="json"), "") + "\n"


def write_record(path: Path, record: Versioned) -> None:
    write_text(path, to_json(record))


def as_stored(file: Path, text: str) -> Content | None:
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


def is_from_this_release(content: Content) -> bool:
    versions = content.get(WRITTEN_BY)
    return isinstance(versions, dict) and versions.get("shardplan") == _installed_versions().get("shardplan")


def is_lock(content: Content) -> bool:
    return content.get("kind") == "lock"


def _version_of(file: Path, content: Content) -> int:
    # In format 1, run records and descriptions of prepared data state no version.
    found = content.get("format_version", 1)
    if type(found) is not int or found < 1:
        message = f"the format version of {file} should be a whole number from 1, not {json.dumps(found)[:40]}"
        raise error_in(file, codes.FORMAT_VERSION, message, "restore the file, or write it again")
    if found > FORMAT_VERSION:
        message = f"{file} has format version {found}, and this shardplan reads versions up to {FORMAT_VERSION}"
        raise error_in(file, codes.FORMAT_VERSION, message, "upgrade shardplan")
    return found


def _to_record(file: Path, content: Content, record: type[Record], hint: str) -> Record:
    current = {key: value for key, value in content.items() if key != WRITTEN_BY}
    try:
        if _version_of(file, content) == 1:
            current = format_1.migrate(current, record)
        return record.model_validate(current)
    except ValidationError as error:
        problem = next(iter(describe_errors(error, current, record).values())).message
    except (LookupError, TypeError, AttributeError) as error:  # a migration reads content that is not yet validated
        problem = f"{file} is not as shardplan wrote it: {type(error).__name__}: {error}"
    raise error_in(file, codes.INVALID_VALUE, problem, hint)


def parse_record(file: Path, text: str | bytes, record: type[Record]) -> Record | None:
    """None if the text is damaged or is another kind of record. A newer format is an error."""
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if not isinstance(content, dict):
        return None
    _version_of(file, content)
    with suppress(ShardplanError):
        return _to_record(file, content, record, hint="")
    return None


def parse_lock(file: Path, content: Content) -> ModelLock:
    return _to_record(file, content, ModelLock, "write the lock file again with `shardplan inspect`")


def _parse_plan(file: Path, content: Content, record: type[AnyPlan]) -> AnyPlan:
    edited = error_in(file, codes.PLAN_EDITED, "the plan was changed after it was compiled", RECOMPILE)
    if _version_of(file, content) == 1:
        if content.get("fingerprint") != format_1.fingerprint_of(content):
            raise edited
        return sealed(_to_record(file, content, record, RECOMPILE))
    try:
        plan = _to_record(file, content, record, RECOMPILE)
    except ShardplanError as error:
        problem = error.diagnostics[0].message
        message = f"the plan was changed after it was compiled, or needs a newer shardplan: {problem}"
        raise error_in(file, codes.PLAN_EDITED, message, RECOMPILE) from None
    if plan.fingerprint != fingerprint_of(plan):
        raise edited
    return plan


def parse_plan(file: Path, content: Content) -> Plan | ServingPlan:
    """A plan whose content matches its fingerprint, by the rule of the format that it was written in."""
    if is_lock(content):
        message = f"{file} is a lock file, not a spec or a plan"
        raise error_in(file, codes.INVALID_VALUE, message, "name it as model.source in a spec")
    if content.get("kind") == "serving":
        return _parse_plan(file, content, ServingPlan)
    return _parse_plan(file, content, Plan)
