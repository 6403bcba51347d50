"""Applies `--set KEY=VALUE` to a spec, as if its file said so."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from shardplan.files.document import MAX_DEPTH, Document, parse_document
from shardplan.files.validation import known_paths
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.spec import Spec


def _bad_override(override: str, problem: str, hint: str) -> ShardplanError:
    return ShardplanError(codes.INVALID_VALUE.at("", f"--set {override[:200]}: {problem}", hint))


def _with_value(section: object, keys: Sequence[str], value: object, override: str) -> object:
    """A copy, since YAML's aliases share their sections. A value of null removes the key."""
    if not keys:
        return value
    key, *rest = keys
    if isinstance(section, list):
        if key not in map(str, range(len(section))):
            problem = f"{key} is no place in a list of {len(section)}"
            raise _bad_override(override, problem, "count its entries from 0, as in adapter.0.rank")
        items = list(section)
        items[int(key)] = _with_value(items[int(key)], rest, value, override)
        return [item for item in items if item is not None]
    if value is None and not (isinstance(section, Mapping) and key in section):
        path = key_of(override).split(".")
        passed = [each for each in path[: -len(keys)] if not each.isdigit()]
        if ".".join((*passed, *keys)) not in known_paths(Spec):
            raise _bad_override(override, "the spec has no such key to remove", "check its spelling")
        return section
    entries = dict(section) if isinstance(section, Mapping) else {}
    entries[key] = _with_value(entries.get(key), rest, value, override)
    return {name: each for name, each in entries.items() if name != key or each is not None}


def key_of(override: str) -> str:
    return override.partition("=")[0].strip()


def _parsed(override: str) -> tuple[str, object]:
    key, _, text = (part.strip() for part in override.partition("="))
    if not text or not all(key.split(".")) or key.count(".") > MAX_DEPTH:
        raise _bad_override(override, "it is not KEY=VALUE", "write it as train.steps=100; null removes a key")
    try:
        document = parse_document(Path(), text)
    except ShardplanError as error:
        problem = f"the value is not YAML: {error.diagnostics[0].message}"
        raise _bad_override(override, problem, "put text in quotes, inside those of the shell") from None
    if not document.values:
        raise _bad_override(
            override, "YAML reads the value as a comment", "put it in quotes, inside those of the shell"
        )
    return key, document.content


def with_overrides(document: Document, overrides: Sequence[str]) -> Document:
    if not isinstance(document.content, Mapping):  # which parsing the spec reports
        return document
    for override in overrides:
        key, value = _parsed(override)
        content = _with_value(document.content, key.split("."), value, override)
        document = replace(document, content=content, overridden=(*document.overridden, key))
    return document
