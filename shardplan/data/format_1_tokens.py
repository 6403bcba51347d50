"""Finds the tokens of a run that began under format 1, whose rules labelled some rows differently."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from shardplan.data.encoding import Encoder
from shardplan.data.settings import EncodingSettings
from shardplan.data.sources import DataSource, sources_of
from shardplan.data.splits import hash_files
from shardplan.data.token_cache import format_1_digest, stored_record, tokens_of
from shardplan.files.model_files import companion_files
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.plan import Plan
from shardplan.schemas.runs import PreparedData

_COLUMN_NAMES = ("text", "prompt", "completion", "messages", "input_ids", "labels", "label")
# A file's name hashed the version of transformers, whose minor version was pinned.
_TRANSFORMERS_VERSIONS = [f"5.27.{patch}" for patch in range(20)]


class FoundTokens(NamedTuple):
    prepared: list[PreparedData]
    """Empty if the run's tokens cannot be had."""
    differ_today: bool


def _file_stems(source: DataSource, plan: Plan, plan_folder: Path) -> set[str] | None:
    """The names that format 1 would give the source's tokens. None unless it is one file, whose hash alone is known."""
    if not (isinstance(source.location, Path) and source.location.is_file()):
        return None
    columns = ", ".join(f"{name}={getattr(source.columns, name)!r}" for name in _COLUMN_NAMES)
    rows, companions = hash_files([source.location]), hash_files(companion_files(plan, plan_folder))
    start = f"(1, {rows!r}, Columns({columns}), {companions!r}, {plan.job_id!r}"
    return {hashlib.sha256(f"{start}, {each!r})".encode()).hexdigest()[:32] for each in _TRANSFORMERS_VERSIONS}


def _evaluation_tokens(
    source: DataSource, plan: Plan, plan_folder: Path, encoder: Encoder, folder: Path
) -> PreparedData:
    """The stored ones keep `eval_loss` comparable over the run."""
    stems = None if source.split else _file_stems(source, plan, plan_folder)
    stored = (stored_record(folder / f"{stem}.json") for stem in stems or ())
    return next(filter(None, stored), None) or tokens_of(source, encoder, folder)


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
    stems = _file_stems(source, plan, plan_folder)
    if fresh and format_1_digest(folder / fresh.file_name) == digest:
        trained, differ_today = fresh, False
    elif stored and (stems is None or Path(stored.file_name).stem in stems):
        trained, differ_today = stored, True
    else:
        return FoundTokens([], differ_today=stored is None)
    evaluated = [_evaluation_tokens(each, plan, plan_folder, encoder, folder) for each in evaluation]
    return FoundTokens([trained, *evaluated], differ_today)
