"""Tokenised examples in Arrow files, which every rank memory-maps."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardplan.data.examples import Boundary, Example, StepBatch
from shardplan.data.holding_out import held_out_masks
from shardplan.schemas.plan import Plan
from shardplan.schemas.runs import PreparedData

SCHEMA = pa.schema(
    {
        "input_ids": pa.list_(pa.int32()),
        "labels": pa.list_(pa.int32()),
        "score": pa.float32(),
        "length": pa.int32(),
        "label_count": pa.int32(),
        "boundary": pa.uint8(),
    }
)


def _array(values: NDArray[Any], kind: pa.DataType) -> pa.Array:
    """`pa.array` would import pandas, to see whether the values are its."""
    return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(values)])


def numbers_in(column: pa.Array) -> NDArray[Any]:
    """A view of a column of numbers, or of all the numbers in a column of lists."""
    flat = column.flatten() if isinstance(column, pa.ListArray) else column
    dtype = np.dtype("f4" if pa.types.is_floating(flat.type) else f"i{flat.type.byte_width}")
    return np.frombuffer(flat.buffers()[1] or b"", dtype, len(flat), flat.offset * dtype.itemsize)


def as_batch(examples: Sequence[Example], boundaries: Sequence[Boundary]) -> pa.RecordBatch:
    lengths = np.array([len(each.input_ids) for each in examples], np.int32)
    offsets = _array(np.concatenate([[0], lengths]).cumsum(dtype=np.int32), pa.int32())

    def lists(rows: Sequence[Sequence[int]]) -> pa.Array:
        values = np.fromiter(itertools.chain.from_iterable(rows), np.int32, int(lengths.sum()))
        return pa.ListArray.from_arrays(offsets, _array(values, pa.int32()))

    # numpy turns None into NaN.
    scores = np.array([each.score if each.mark is None else each.mark for each in examples], np.float32)
    columns = [
        lists([each.input_ids for each in examples]),
        lists([each.labels for each in examples]),
        _array(scores, pa.float32()),
        _array(lengths, pa.int32()),
        _array(np.array([each.label_count for each in examples], np.int32), pa.int32()),
        _array(np.array(boundaries, np.uint8), pa.uint8()),
    ]
    return pa.RecordBatch.from_arrays(columns, schema=SCHEMA)


def selected(batch: pa.RecordBatch, rows: Sequence[int], boundaries: NDArray[Any]) -> pa.RecordBatch:
    """Those rows of the batch, with these boundaries."""
    taken = batch.take(_array(np.array(rows, np.int64), pa.int64()))
    return pa.RecordBatch.from_arrays([*taken.columns[:-1], _array(boundaries, pa.uint8())], schema=SCHEMA)


def read_table(file: Path) -> pa.Table:
    return pa.ipc.open_stream(pa.memory_map(str(file))).read_all()


def _column(table: pa.Table, name: str) -> NDArray[Any]:
    # A source of nothing but duplicates has no chunk.
    return np.concatenate([numbers_in(chunk) for chunk in table[name].chunks] or [np.empty(0, np.int8)])


@dataclass(frozen=True)
class TokenizedData:
    table: pa.Table
    rows: NDArray[np.int64]
    """The rows of the table that this split uses."""
    source_sizes: Sequence[int]
    lengths: NDArray[np.int32]
    label_counts: NDArray[np.int32]
    boundaries: NDArray[Any]

    @classmethod
    def of(
        cls, table: pa.Table, rows_by_source: Sequence[NDArray[np.int64]], boundaries: NDArray[Any]
    ) -> "TokenizedData":
        rows = np.concatenate(rows_by_source)
        lengths, label_counts = (_column(table, name)[rows] for name in ("length", "label_count"))
        return cls(table, rows, list(map(len, rows_by_source)), lengths, label_counts, boundaries[rows])

    @cached_property
    def continued(self) -> NDArray[np.bool_]:
        is_continued: NDArray[np.bool_] = self.boundaries == Boundary.TURN
        return is_continued

    @cached_property
    def _batches(self) -> list[pa.RecordBatch]:
        return [each for each in self.table.to_batches() if len(each)]

    @cached_property
    def _batch_starts(self) -> NDArray[np.int64]:
        return np.cumsum([0, *map(len, self._batches)])

    def __len__(self) -> int:
        return len(self.rows)

    def _row(self, index: int) -> pa.RecordBatch:
        position = int(self.rows[index])
        at = int(self._batch_starts.searchsorted(position, side="right")) - 1
        return self._batches[at].slice(position - int(self._batch_starts[at]), 1)

    def input_ids(self, index: int) -> NDArray[Any]:
        return numbers_in(self._row(index)["input_ids"])

    def example(self, index: int) -> Example:
        row = self._row(index)
        score = row["score"][0].as_py()
        is_scored = score is not None and not np.isnan(score)
        return Example(
            numbers_in(row["input_ids"]).tolist(), numbers_in(row["labels"]).tolist(), score if is_scored else None
        )

    def batch(self, examples: Sequence[int], start: int = 0) -> StepBatch[Example]:
        chosen = np.asarray(examples)

        def fetch(indices: Sequence[int]) -> list[Example]:
            return [self.example(examples[index]) for index in indices]

        return StepBatch(self.lengths[chosen].tolist(), int(self.label_counts[chosen].sum()), fetch)


def boundaries_in(table: pa.Table) -> NDArray[Any]:
    # Format 1 had one example a row.
    return _column(table, "boundary") if "boundary" in table.column_names else np.full(len(table), Boundary.ROW)


def open_data(plan: Plan, tokens: Sequence[PreparedData], folder: Path) -> tuple[TokenizedData, TokenizedData | None]:
    """The examples to train on, and those to evaluate on."""
    assert plan.data is not None
    tables = [read_table(folder / each.file_name) for each in tokens]
    rows = np.split(np.arange(sum(map(len, tables))), np.cumsum([len(each) for each in tables[:-1]], dtype=int))
    count = len(plan.data.training_sources)
    trained, evaluated = rows[:count], rows[count:]
    by_source = list(map(boundaries_in, tables))
    if plan.data.held_out:
        masks = held_out_masks(plan.data.held_out, by_source)
        trained = [each[~mask] for each, mask in zip(rows, masks, strict=True)]
        evaluated = [each[mask] for each, mask in zip(rows, masks, strict=True)]
    table = pa.concat_tables(each.select(SCHEMA.names[:5]) for each in tables)
    boundaries = np.concatenate(by_source)
    held_out_data = TokenizedData.of(table, evaluated, boundaries) if evaluated else None
    return TokenizedData.of(table, trained, boundaries), held_out_data
