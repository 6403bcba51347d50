"""Tokenises each source into a file, once. A later run finds the file by a hash of all that decides its tokens."""

import hashlib
import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from shardplan.data.chunks import Tally, nothing_to_learn
from shardplan.data.duplicates import Deduplicator, require_examples_for_weights
from shardplan.data.encoding import Encoder
from shardplan.data.holding_out import held_out_masks
from shardplan.data.preference_files import ends_a_preference
from shardplan.data.progress import show_rows
from shardplan.data.rows import BadRows
from shardplan.data.settings import EncodingSettings
from shardplan.data.sources import DataSource, require_one_side_each, sources_of
from shardplan.data.token_files import SCHEMA, boundaries_in, numbers_in, read_table
from shardplan.data.workers import encode_source
from shardplan.files.checksums import checksum_of
from shardplan.files.durable import sync, writing
from shardplan.files.formats import parse_record, to_json
from shardplan.schemas.objectives import OnPreferences
from shardplan.schemas.plan import Plan
from shardplan.schemas.runs import PreparedData

_FORMAT_1_ROWS_AT_ONCE = 1000


def _checksum(file: Path, digest: str) -> str:
    """It also covers the digest, since damage to that would look like other data."""
    return hashlib.sha256(f"{checksum_of(file)} {digest}".encode()).hexdigest()


def _tokenize(source: DataSource, encoder: Encoder, file: Path, deduplicator: Deduplicator | None) -> PreparedData:
    # A hash for each column, so that the digest does not depend on how the rows came in chunks.
    hashes = {name: hashlib.sha256() for name in SCHEMA.names}
    tally, bad = Tally(), BadRows()
    with file.open("wb") as output, pa.ipc.new_stream(output, SCHEMA) as writer, show_rows(source) as advance:
        for batch, chunk_tally, errors in encode_source(source, encoder):
            for error in errors:
                bad.add(error)
            tally.add(chunk_tally)
            advance(chunk_tally.counts["rows"])
            if deduplicator:
                batch, duplicates = deduplicator.new_in(batch)
                tally.counts.update(duplicates=duplicates)
            if len(batch) and not (bad or tally.refused):
                writer.write_batch(batch)
                for name, column_hash in hashes.items():
                    column_hash.update(numbers_in(batch[name]).data)
                tokens, labels = (int(numbers_in(batch[name]).sum()) for name in ("length", "label_count"))
                examples = len(batch)
                if isinstance(encoder.settings.objective, OnPreferences):
                    examples = int(ends_a_preference(numbers_in(batch["boundary"])).sum())
                tally.counts.update(examples=examples, tokens=tokens, labels=labels)
    bad.stop_if_any()
    tally.require_no_refusal(encoder.settings)
    sync(file)
    if not (tally.counts["labels"] or tally.counts["duplicates"]):
        raise nothing_to_learn(source, tally)
    counts: dict[str, Any] = {"examples": 0, "truncated": 0, "unlabelled": 0, **tally.counts}
    digest = hashlib.sha256(b"".join(each.digest() for each in hashes.values())).hexdigest()
    return PreparedData(
        file_name=file.name,
        checksum=_checksum(file, digest),
        digest=digest,
        labelled_ids=tuple(sorted(tally.labelled_ids)),
        **counts,
    )


def format_1_digest(file: Path) -> str:
    table, digest = read_table(file), hashlib.sha256()
    for start in range(0, len(table), _FORMAT_1_ROWS_AT_ONCE):
        for name in SCHEMA.names[:5]:
            for chunk in table[name].slice(start, _FORMAT_1_ROWS_AT_ONCE).chunks:
                digest.update(numbers_in(chunk.fill_null(math.nan) if chunk.null_count else chunk).data)
    return digest.hexdigest()


def _is_sound(file: Path, record: PreparedData) -> bool:
    if record.checksum is not None:
        return _checksum(file, record.digest) == record.checksum
    # Format 1 has no checksum, but its digest covers every token.
    with suppress(pa.ArrowException, KeyError, ValueError):
        read_table(file).validate(full=True)
        return format_1_digest(file) == record.digest
    return False


def stored_record(record: Path) -> PreparedData | None:
    """None unless the record and its file are there, and sound."""
    with suppress(OSError):
        found = parse_record(record, record.read_bytes(), PreparedData)
        file = record.with_suffix(".arrow")
        if found and found.file_name == file.name and file.is_file() and _is_sound(file, found):
            return found
    return None


def tokens_of(
    source: DataSource,
    encoder: Encoder,
    folder: Path,
    deduplicator: Deduplicator | None = None,
    earlier: Sequence[PreparedData] = (),
) -> PreparedData:
    """`earlier` are the sources that the deduplicator has had."""
    with source.blamed():
        source.require_no_overlap()  # the evaluation data is no part of the name
        key = f"{source.digest()} {source.columns!r} {encoder.settings.key}"
        key += f" without repeats of {[each.digest for each in earlier]}" if deduplicator else ""
        record = folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"
        if found := stored_record(record):
            if deduplicator:
                deduplicator.has_kept(folder / found.file_name)
            return found
        with writing(folder):
            record.unlink(missing_ok=True)
            tokens = _tokenize(source, encoder, record.with_suffix(".arrow"), deduplicator)
            record.write_text(to_json(tokens))  # written last, so that it marks the file as complete
        return tokens


def tokenize(plan: Plan, plan_folder: Path, folder: Path) -> list[PreparedData]:
    """Tokenises each of the plan's sources into `folder`. Results that are there are reused."""
    assert plan.data is not None
    encoder = Encoder(EncodingSettings.of(plan, plan_folder))
    sources = sources_of(plan.data, plan_folder)
    deduplicator = Deduplicator(plan.objective) if plan.data.deduplicate else None
    prepared: list[PreparedData] = []
    for source in sources:
        prepared.append(tokens_of(source, encoder, folder, None if source.is_evaluation else deduplicator, prepared))
    require_examples_for_weights(plan.data, [each.examples for each in prepared])
    if plan.data.held_out:
        require_one_side_each(plan.data, sources)
        # It raises if the rows are too few, which `prepare` should say too.
        held_out_masks(plan.data.held_out, [boundaries_in(read_table(folder / each.file_name)) for each in prepared])
    return prepared


def remove_all_but(kept: Sequence[PreparedData], folder: Path) -> None:
    stems = {Path(each.file_name).stem for each in kept}
    with writing(folder):
        for file in folder.iterdir():
            if file.stem not in stems and file.is_file():
                file.unlink()
