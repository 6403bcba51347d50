"""Drops the examples that repeat an earlier one. It keeps a hash of each example, and never its tokens."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128

from shardplan.data.examples import Boundary
from shardplan.data.preference_files import ends_a_preference
from shardplan.data.token_files import numbers_in, read_table, selected
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.objectives import Objective, OnPreferences
from shardplan.schemas.plan.training import PlannedData


def _hashed_examples(batch: pa.RecordBatch, are_preferences: bool) -> Iterator[tuple[int, range]]:
    """Each example's hash and its sequences. A preference has several, and a batch has all or none of them."""
    ids, labels, scores, lengths, boundaries = (
        numbers_in(batch[name]) for name in ("input_ids", "labels", "score", "length", "boundary")
    )
    is_last = ends_a_preference(boundaries) if are_preferences else np.ones(len(batch), bool)
    offsets = [0, *lengths.cumsum().tolist()]
    start = 0
    for stop in (np.flatnonzero(is_last) + 1).tolist():
        tokens = slice(offsets[start], offsets[stop])
        content = xxh3_128()
        # The last boundary tells only of the example's place in its row.
        for part in (
            lengths[start:stop],
            boundaries[start : stop - 1],
            scores[start:stop],
            ids[tokens],
            labels[tokens],
        ):
            content.update(part.data)
        yield content.intdigest(), range(start, stop)
        start = stop


class Deduplicator:
    """It is given the training sources in order."""

    def __init__(self, objective: Objective) -> None:
        self._are_preferences = isinstance(objective, OnPreferences)
        self._seen: set[int] = set()
        self._unread: list[Path] = []

    def has_kept(self, file: Path) -> None:
        """For a source that an earlier run stored. Its file is read only if a later source is tokenised."""
        self._unread.append(file)

    def new_in(self, batch: pa.RecordBatch) -> tuple[pa.RecordBatch, int]:
        """The examples that have not come before, and the number of the others."""
        while self._unread:
            for stored in read_table(self._unread.pop()).to_batches():
                self._seen.update(key for key, _ in _hashed_examples(stored, self._are_preferences))
        boundaries = numbers_in(batch["boundary"]).copy()
        kept: list[int] = []
        duplicates = 0
        for key, sequences in _hashed_examples(batch, self._are_preferences):
            if key not in self._seen:
                self._seen.add(key)
                kept += sequences
                continue
            duplicates += 1
            if kept and boundaries[sequences[-1]] == Boundary.ROW:  # what is left of the row must still end
                boundaries[kept[-1]] = Boundary.ROW
        return (selected(batch, kept, boundaries[kept]) if duplicates else batch), duplicates


def require_examples_for_weights(data: PlannedData, sizes: Sequence[int]) -> None:
    """`sizes` are those of the sources. Where they are only joined, one may well be left empty."""
    if data.weights and 0 in sizes:
        index = sizes.index(0)
        message = f"every example of source {index} repeats an earlier source's, so none is left to fill its share"
        hint = "remove that source, or data.deduplicate"
        raise ShardplanError(codes.BAD_DATA.at(f"data.sources.{index}.path", message, hint))
