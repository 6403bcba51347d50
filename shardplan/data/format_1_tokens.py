"""Finds the tokens of a run that began under format 1, whose rules labelled some rows differently."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from shardplan.data.encoding import Encoder
from shardplan.data.settings import EncodingSettings
from shardplan.data.sources import DataSource, sources_of
from shardplan.data.splits import hash_files
from shardplan.data.token_cache import stored_record, tokens_of
from shardplan.data.token_files import SCHEMA, numbers_in, read_table
from shardplan.files.model_files import companion_files
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.plan import Plan
from shardplan.schemas.runs import PreparedData

_ROWS_AT_ONCE = 1000
_COLUMN_NAMES = ("text", "prompt", "completion", "messages", "input_ids", "labels", "label")
# A file's name hashed the version of transformers, whose minor version was pinned.
_TRANSFORMERS_VERSIONS = [f"5.27.{patch}" for patch in range(20)]


class FoundTokens(NamedTuple):
    prepared: list[PreparedData]
    """Empty if the run's tokens cannot be had."""
    differ_today: bool


def _digest(file: Path) -> str:
    table, digest = read_table(file), hashlib.sha256()
    for start in range(0, len(table), _ROWS_AT_ONCE):
        for name in SCHEMA.names[:5]:
            for chunk in table[name].slice(start, _ROWS_AT_ONCE).chunks:
                digest.update(numbers_in(chunk).data)
    return digest.hexdigest()


def _is_made_from(stored: PreparedData, source: DataSource, plan: Plan, plan_folder: Path) -> bool:
    """Whether the rows and the tokenizer are still those that the file's name hashes. Only a file's hash is known."""
    if not (isinstance(source.location, Path) and source.location.is_file()):
        return True
    columns = ", ".join(f"{name}={getattr(source.columns, name)!r}" for name in _COLUMN_NAMES)
    rows, companions = hash_files([source.location]), hash_files(companion_files(plan, plan_folder))
    keys = (
        f"(1, {rows!r}, Columns({columns}), {companions!r}, {plan.job_id!r}, {each!r})"
        for each in _TRANSFORMERS_VERSIONS
    )
    return any(stored.file_name.startswith(hashlib.sha256(key.encode()).hexdigest()[:32]) for key in keys)


def format_1_tokens(plan: Plan, plan_folder: Path, folder: Path, digest: str) -> FoundTokens:
    """`digest` is that of the run's tokens. If today's rules give others, the stored ones are used."""
    assert plan.data is not None
    source, *evaluation = sources_of(plan.data, plan_folder)
    encoder = Encoder(replace(EncodingSettings.of(plan, plan_folder), refuses_truncation=False, as_in_format_1=True))
    stored = next((each for each in map(stored_record, folder.glob("*.json")) if each and each.digest == digest), None)
    try:
        fresh = tokens_of(source, encoder, folder)
    except ShardplanError:  # today's rules refuse some rows that format 1 took
        fresh = None
    if fresh and _digest(folder / fresh.file_name) == digest:
        trained, differ_today = fresh, False
    elif stored and _is_made_from(stored, source, plan, plan_folder):
        trained, differ_today = stored, True
    else:
        return FoundTokens([], differ_today=stored is None)
    return FoundTokens([trained, *(tokens_of(each, encoder, folder) for each in evaluation)], differ_today)
