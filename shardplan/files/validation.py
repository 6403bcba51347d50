"""Turns pydantic's validation errors into diagnostics."""

import difflib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import get_args

from pydantic import BaseModel, Tag, ValidationError
from pydantic_core import ErrorDetails

from shardplan.compiler.wording import either, suggest
from shardplan.files.peer_keys import hint_for_peer_key
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.names import leaf_of, parent_of
from shardplan.schemas.spec import Spec

Place = tuple[str | int, ...]

_PLAIN_WORDS = {
    "model_type": "should be a mapping of keys to values",
    "tuple_type": "should be a list, as in [a, b]",
    "too_short": "should have more entries",
    "too_long": "should have fewer entries",
    "string_type": "should be text",
    "string_too_short": "should not be empty",
}


def _is_other_kind(annotation: object, kind: str) -> bool:
    """Whether this is the tag of another member of the union that `kind`, such as `scheme=lora`, is in."""
    is_in_union = isinstance(annotation, Tag) and annotation.tag.partition("=")[0] == kind.partition("=")[0]
    return is_in_union and annotation != Tag(kind)


def _records_in(annotation: object, kind: str) -> Iterator[type[BaseModel]]:
    if any(_is_other_kind(argument, kind) for argument in get_args(annotation)):
        return
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _records_in(argument, kind)


@cache
def known_paths(record: type[BaseModel], kind: str = "") -> frozenset[str]:
    """The record's dotted keys. With a `kind`, those of the other members of its union are left out."""
    nested = (
        f"{name}.{path}"
        for name, field in record.model_fields.items()
        for inner in _records_in(field.annotation, kind)
        for path in known_paths(inner, kind)
    )
    return frozenset((*record.model_fields, *nested))


def _place_of(error: ErrorDetails, content: object) -> Place:
    """The error's location without the names of union members, which are not in the document."""
    place: list[str | int] = []
    for step in error["loc"]:
        in_list = isinstance(content, list) and isinstance(step, int) and step < len(content)
        if in_list or (isinstance(content, Mapping) and step in content):
            place.append(step)
            content = content[step]  # type: ignore[index]
    if error["type"] == "missing":
        place.append(error["loc"][-1])
    if error["type"] == "union_tag_invalid" and isinstance(content, Mapping):  # and not a bare name
        place.append(error["ctx"]["tag"].partition("=")[0])
    return tuple(place)


def _kind_of_section(error: ErrorDetails) -> str:
    """The tag of the adapter or optimizer that has the unknown key. Empty in any other section."""
    tags = (step for step in error["loc"][:-1] if isinstance(step, str) and step.startswith(("scheme=", "name=")))
    return next(tags, "")


def _hint_for_key(place: Place, kind: str, record: type[BaseModel]) -> str:
    key = str(place[-1])
    section = ".".join(step for step in place[:-1] if isinstance(step, str))
    if section and f"{section}.{key}" in known_paths(record):
        return f"remove it: {key} belongs to another kind of {section}"
    # Serving engines use some of the trainers' keys, with other meanings.
    if record is Spec and not section.startswith("serving") and (hint := hint_for_peer_key(key)):
        is_nested_source = section in ("data.eval", "data.sources")
        return hint.replace("is data.path", f"is {section}.path") if is_nested_source else hint
    known = known_paths(record, kind)
    siblings = sorted(leaf_of(path) for path in known if parent_of(path) == section)
    if elsewhere := sorted(path for path in known if leaf_of(path) == key):
        return f"did you mean {min(elsewhere, key=lambda path: not path.startswith(section))}?"
    if closest := difflib.get_close_matches(key.lower(), siblings, n=1):
        return f"did you mean {closest[0]}?"
    return f"use {either(siblings)}" if siblings else "remove it"


def _choices(error: ErrorDetails) -> list[str]:
    if error["type"] == "union_tag_invalid":
        return [tag.strip("'").partition("=")[2] for tag in error["ctx"]["expected_tags"].split(", ")]
    if error["type"] == "literal_error":
        return [choice.strip("'") for choice in error["ctx"]["expected"].replace(" or ", ", ").split(", ")]
    return []


def _requirement(error: ErrorDetails) -> str:
    if choices := _choices(error):
        return f"should be {either(choices)}"
    plain = error["msg"].removeprefix("Value error, ").removeprefix("Input ").partition(", unable")[0]
    return _PLAIN_WORDS.get(error["type"], plain)


def _describe(place: Place, errors: Sequence[ErrorDetails], record: type[BaseModel]) -> Diagnostic:
    path = ".".join(map(str, place))
    first = errors[0]
    if first["type"] in ("extra_forbidden", "invalid_key"):
        return codes.UNKNOWN_KEY.at(path, f"unknown key {path}", _hint_for_key(place, _kind_of_section(first), record))
    if first["type"] == "missing":
        return codes.MISSING_KEY.at(path, f"{path} is required", f"add {place[-1]}")
    given = first["ctx"]["tag"].partition("=")[2] if first["type"] == "union_tag_invalid" else first["input"]
    requirement = ", or ".join(dict.fromkeys(map(_requirement, errors)))
    fallback = "change it"
    if isinstance(given, Mapping | list):
        shown = ""
    elif given is None:
        shown = ", not empty"
    else:
        shown = f", not {repr(given)[:60]}"
        if first["type"] == "string_type":
            fallback = "put it in quotes"
    if path.startswith("objective") and str(given).lower() == "ipo":
        return codes.INVALID_VALUE.at(path, f"{path} {requirement}{shown}", "use objective: {name: dpo, loss: ipo}")
    hint = suggest(str(given).lower(), (choice for error in errors for choice in _choices(error)), fallback)
    return codes.INVALID_VALUE.at(path, f"{path or 'the file'} {requirement}{shown}", hint)


def describe_errors(error: ValidationError, content: object, record: type[BaseModel]) -> dict[Place, Diagnostic]:
    """One diagnostic for each place that is wrong."""
    by_place: dict[Place, list[ErrorDetails]] = defaultdict(list)
    for details in error.errors(include_url=False):
        by_place[_place_of(details, content)].append(details)
    return {place: _describe(place, errors, record) for place, errors in by_place.items()}
