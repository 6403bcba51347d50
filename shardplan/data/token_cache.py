"""The tokenised data: written once for a job, by its first rank, and memory-mapped by every rank."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pyarrow as pa
from datasets import Dataset, Features, List, Value, concatenate_datasets
from datasets.arrow_writer import ArrowWriter
from numpy.typing import NDArray

from shardplan.data.encoding import encode_rows
from shardplan.data.examples import IGNORED, Example, StepBatch
from shardplan.data.order import split_off
from shardplan.data.rows import BadRows, Row, bad_data
from shardplan.data.scores import score_of
from shardplan.data.sources import DataSource, sources_of
from shardplan.data.splits import hash_files
from shardplan.data.tokenizer import load_tokenizer
from shardplan.files.durable import sync, writing
from shardplan.files.formats import parse_record, to_json
from shardplan.files.model_files import companion_files
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.objectives import Scoring
from shardplan.schemas.plan import Plan
from shardplan.schemas.runs import PreparedData

# Raise it whenever the same rows would give other tokens.
_ENCODING_REVISION = 1
_ROWS_AT_ONCE = 1000
_FEATURES = Features(
    input_ids=List(Value("int32")),
    labels=List(Value("int32")),
    score=Value("float32"),
    length=Value("int32"),
    label_count=Value("int32"),
    was_truncated=Value("bool"),
)


@dataclass(frozen=True)
class TokenizedData:
    table: Dataset
    rows: NDArray[np.int64]
    """The rows of the table that this split uses."""
    source_sizes: Sequence[int]
    lengths: NDArray[np.int32]
    label_counts: NDArray[np.int32]

    @classmethod
    def of(cls, table: Dataset, rows_by_source: Sequence[NDArray[np.int64]]) -> "TokenizedData":
        rows = np.concatenate(rows_by_source)
        lengths, label_counts = (table.data.column(name).to_numpy()[rows] for name in ("length", "label_count"))
        return cls(table, rows, list(map(len, rows_by_source)), lengths, label_counts)

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, examples: Sequence[int], start: int = 0) -> StepBatch[Example]:
        chosen = np.asarray(examples)

        def fetch(indices: Sequence[int]) -> list[Example]:
            found = self.table[[int(self.rows[chosen[index]]) for index in indices]]
            return list(map(Example, found["input_ids"], found["labels"], found["score"]))

        return StepBatch(self.lengths[chosen].tolist(), int(self.label_counts[chosen].sum()), fetch)


def _checked_and_truncated(row: Row, example: Example, plan: Plan) -> Example:
    vocab_size, max_length = plan.model.vocab_size, plan.training.max_length
    if not example.input_ids:
        raise bad_data(f"{row.place} has no tokens", "remove the row")
    ids = [*example.input_ids, *(label for label in example.labels if label != IGNORED)]
    if min(ids) < 0 or max(ids) >= vocab_size:
        outside = next(token for token in ids if not 0 <= token < vocab_size)
        message = f"{row.place}: token {outside} is outside the model's vocabulary of {vocab_size}"
        raise bad_data(message, "tokenise with this model's tokenizer")
    score = score_of(row, plan.objective)
    return Example(example.input_ids[:max_length], example.labels[:max_length], score)


def _table(encoded: Sequence[tuple[Row, Example]], plan: Plan, bad: BadRows) -> pa.Table:
    examples, was_truncated = [], []
    for row, whole in encoded:
        try:
            examples.append(_checked_and_truncated(row, whole, plan))
            was_truncated.append(len(whole.input_ids) > plan.training.max_length)
        except ShardplanError as error:
            bad.add(error)
    columns = {
        "input_ids": [example.input_ids for example in examples],
        "labels": [example.labels for example in examples],
        "score": [example.score for example in examples],
        "length": [len(example.input_ids) for example in examples],
        "label_count": [example.label_count for example in examples],
        "was_truncated": was_truncated,
    }
    return pa.table(columns, schema=_FEATURES.arrow_schema)


def _tables(plan: Plan, source: DataSource, companions: Sequence[Path]) -> Iterator[pa.Table]:
    get_tokenizer = cache(partial(load_tokenizer, plan, companions))
    bad = BadRows()
    rows = source.rows(bad)
    # At inference, a classifier gets text as the tokenizer encodes it, with no end-of-text token added.
    with_end = not isinstance(plan.objective, Scoring)
    try:
        for first in rows:
            chunk = itertools.chain([first], itertools.islice(rows, _ROWS_AT_ONCE - 1))
            table = _table(encode_rows(chunk, get_tokenizer, bad, with_end), plan, bad)
            if not bad:
                yield table
    except ShardplanError as error:  # the rest of the file cannot be read
        bad.add(error)
    bad.stop_if_any()


def _tokenize(plan: Plan, source: DataSource, companions: Sequence[Path], file: Path) -> PreparedData:
    digest = hashlib.sha256()
    examples = truncated = unlabelled = 0
    with ArrowWriter(features=_FEATURES, path=str(file)) as writer:
        for table in _tables(plan, source, companions):
            writer.write_table(table)
            for column in (each.combine_chunks() for each in table.drop_columns("was_truncated").columns):
                values = column.flatten() if isinstance(column, pa.ListArray) else column
                digest.update(values.to_numpy(zero_copy_only=False).tobytes())
            examples += len(table)
            truncated += int(table["was_truncated"].to_numpy().sum())
            unlabelled += int((table["label_count"].to_numpy() == 0).sum())
        writer.finalize()
    sync(file)
    if unlabelled == examples:
        problem = "no example has a labelled token within max_length" if examples else "it has no rows"
        raise bad_data(f"there is nothing to learn from {source.location}: {problem}", "check it and data.max_length")
    return PreparedData(
        file_name=file.name, digest=digest.hexdigest(), examples=examples, truncated=truncated, unlabelled=unlabelled
    )


def _tokens_of(plan: Plan, source: DataSource, companions: Sequence[Path], folder: Path) -> PreparedData:
    inputs = (source.digest(), source.columns, hash_files(companions), plan.job_id, version("transformers"))
    name = hashlib.sha256(repr((_ENCODING_REVISION, *inputs)).encode()).hexdigest()[:32]
    record, file = folder / f"{name}.json", folder / f"{name}.arrow"
    with suppress(OSError):
        if file.exists() and (cached := parse_record(record, record.read_bytes(), PreparedData)):
            return cached
    with writing(folder):
        record.unlink(missing_ok=True)
        tokens = _tokenize(plan, source, companions, file)
        record.write_text(to_json(tokens))  # written last, so that it marks the file as complete
    return tokens


def tokenize(plan: Plan, plan_folder: Path, folder: Path) -> list[PreparedData]:
    """Tokenises each of the plan's sources into `folder`. Results that are there are reused, and stale ones removed."""
    assert plan.data is not None
    companions = companion_files(plan, plan_folder)
    found = []
    for source in sources_of(plan.data, plan_folder):
        with source.blamed():
            found.append(_tokens_of(plan, source, companions, folder))
    for file in folder.iterdir():
        if not any(tokens.file_name.startswith(file.stem) for tokens in found):
            file.unlink()
    return found


def open_data(plan: Plan, tokens: Sequence[PreparedData], folder: Path) -> tuple[TokenizedData, TokenizedData | None]:
    """The examples to train on, and those to evaluate on."""
    assert plan.data is not None
    table = concatenate_datasets([Dataset.from_file(str(folder / each.file_name)) for each in tokens])
    rows = np.split(np.arange(len(table)), np.cumsum([each.examples for each in tokens[:-1]], dtype=int))
    count = len(plan.data.training_sources)
    trained, evaluated = rows[:count], rows[count:]
    for index, whole in enumerate(rows[:count]):
        if parts := split_off(plan, len(whole)):
            trained[index] = whole[parts[0]]
            evaluated.append(whole[parts[1]])
    return TokenizedData.of(table, trained), TokenizedData.of(table, evaluated) if evaluated else None
