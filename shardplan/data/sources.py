"""The sources of a job's rows, each with its slice, its limit and its columns, and kept apart from the evaluation."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from shardplan.data.columns import no_row_has, renamed_optional_columns, with_columns
from shardplan.data.folders import FileId, file_id
from shardplan.data.rows import BadRows, Entry, ReadOptions, Row, bad_data, column_name
from shardplan.data.slices import UNCOUNTED, Slice, parse_slices
from shardplan.data.splits import FileSplit, Span, Split, needs_datasets, open_split
from shardplan.files.paths import under
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic, ShardplanError
from shardplan.schemas.plan.training import PlannedData
from shardplan.schemas.spec.data import HUB_PREFIX, Columns

# `first_rows` counts the rows of files up to this size, and passes over up to this many rows of larger ones.
_SMALL_BYTES = 2**22
_FEW_ROWS = 10_000


def _up_to_a_block(rows: Iterable[Row]) -> Iterator[Row]:
    for row in rows:
        yield replace(row, continues=False)
        if row.continues:
            return


@dataclass(frozen=True)
class DataSource:
    key: str
    """The key in the spec that names this source."""
    location: Path | str
    """A file or folder, or a hub dataset's name with an optional `/PATH` and `@revision`."""
    subset: str | None
    split: str | None
    columns: Columns
    columns_key: str = "data.columns"
    limit: int | None = None
    ignored_columns: frozenset[str] = frozenset()
    is_evaluation: bool = False
    evaluation: "DataSource | None" = None
    """For a training source, the job's evaluation source, whose rows it must not have."""

    def __str__(self) -> str:
        return f"{self.split} of {self.location}" if self.split else str(self.location)

    @property
    def left_out(self) -> Path | None:
        """The file or folder of the evaluation data, if it is on this machine."""
        location = self.evaluation.location if self.evaluation else None
        return location if isinstance(location, Path) and os.path.exists(location) else None  # noqa: PTH110

    @cached_property
    def slices(self) -> list[Slice]:
        return parse_slices(self.split)

    @cached_property
    def origin(self) -> tuple[FileId | str, str | None]:
        """Equal for two sources that take their splits from the same data."""
        return self.location if isinstance(self.location, str) else file_id(self.location), self.subset

    def _evaluation_files(self, split: str) -> set[FileId]:
        """The files that a split of a folder leaves out. Slices of one split share their files."""
        other, left_out, folder = self.evaluation, self.left_out, self.location
        if other is None or left_out is None or isinstance(folder, str) or not folder.is_dir():
            return set()
        if needs_datasets(left_out) and not needs_datasets(folder):
            is_around = folder.resolve().is_relative_to(left_out.resolve())
            return set() if is_around else set(map(file_id, left_out.rglob("*")))
        with other.blamed():
            apart = [stored for part, stored in other.parts if (other.origin, part.split) != (self.origin, split)]
        return {file_id(file) for stored in apart for file in stored.files}

    @cached_property
    def parts(self) -> list[tuple[Slice, Split]]:
        """Each slice that `split` names, with the split that it is taken from."""
        options = ReadOptions(self.columns, self.ignored_columns)
        takes_only_split = self.is_evaluation and self.split is None
        splits = {
            name: open_split(self.location, self.subset, name, options, self._evaluation_files(name), takes_only_split)
            for name in dict.fromkeys(part.split for part in self.slices)
        }
        return [(part, splits[part.split]) for part in self.slices]

    def digest(self) -> str:
        """Changes whenever the rows might."""
        return repr(
            ([stored.digest() for _, stored in self.parts], self.split, self.limit, sorted(self.ignored_columns))
        )

    def _mapped(self, entries: Iterable[Entry], bad: BadRows) -> Iterator[Row]:
        if self.columns == Columns():
            yield from bad.passing(entries)
            return
        for row in bad.passing(entries):
            try:
                mapped = with_columns(row, self.columns)
            except ShardplanError as error:
                bad.add(error)
            else:
                yield mapped

    @cached_property
    def spans(self) -> list[Span]:
        """The rows that the slices and the limit select. Files are counted only if that depends on it."""
        spans = []
        left = self.limit
        for number, (part, stored) in enumerate(self.parts, start=1):
            needs_count = part.needs_count or (left is not None and number < len(self.parts))
            rows = part.rows_among(stored.count() if needs_count else UNCOUNTED)[:left]
            spans.append(Span(stored, rows, part.is_whole))
            left = None if left is None else left - len(rows)
        return spans

    def _overlap_error(self, other: "DataSource") -> ShardplanError:
        message = f"the evaluation rows ({other}) overlap the training rows ({self})"
        hint = "take slices that do not meet, such as train[:90%] and train[90%:], or use eval: {fraction: 0.1}"
        return ShardplanError(codes.BAD_DATA.at("data.eval.split" if other.split else other.key, message, hint))

    def require_no_overlap(self) -> None:
        """Raises if it has rows of the evaluation data."""
        other = self.evaluation
        if other is None or isinstance(other.location, str) != isinstance(self.location, str):
            return
        if isinstance(other.location, Path) and self.left_out is None:
            return
        with other.blamed():
            evaluated = other.spans
        if any(ours.overlaps(theirs) for ours in self.spans for theirs in evaluated):
            raise self._overlap_error(other)

    def _require_no_plain_overlap(self) -> None:
        """Finds the overlaps that show in the slices themselves, without reading the data."""
        other = self.evaluation
        if other is None or other.origin != self.origin or (self.limit and len(self.slices) > 1):
            return
        if any(ours.plainly_overlaps(theirs, self.limit) for ours in self.slices for theirs in other.slices):
            raise self._overlap_error(other)

    def _entries(self) -> Iterator[Entry]:
        self.require_no_overlap()
        entries = itertools.chain.from_iterable(span.stored.entries(span.rows) for span in self.spans)
        if first := next(entries, None):
            entries = itertools.chain([first], entries)
            yield from self._with_every_column(entries) if renamed_optional_columns(self.columns) else entries
        elif not all(part.is_whole for part in self.slices):
            count = sum(span.stored.count() for span in self.spans)
            raise bad_data(f"{self} selects none of its {count:,} rows", "widen the slice; a .txt file is one row")

    def count(self) -> int:
        """How many rows it selects. Files are read to their end."""
        return sum(len(range(span.stored.count())[span.rows.start : span.rows.stop]) for span in self.spans)

    def rows(self, bad: BadRows) -> Iterator[Row]:
        """The rows with their columns renamed. The error for one that is unreadable or lacks a column goes to `bad`."""
        return self._mapped(self._entries(), bad)

    def _with_every_column(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        unseen = renamed_optional_columns(self.columns)
        for entry in entries:
            if unseen and isinstance(entry, Row):
                unseen = {theirs: ours for theirs, ours in unseen.items() if theirs not in entry.fields}
            yield entry
        yield from (no_row_has(self, ours, theirs) for theirs, ours in unseen.items())

    @property
    def is_quick_to_count(self) -> bool:
        if needs_datasets(self.location):
            return False
        if not (self.limit and len(self.slices) > 1) and not any(part.needs_count for part in self.slices):
            return True
        return sum(stored.size() for _, stored in self.parts) <= _SMALL_BYTES

    def _first_entries(self, count: int) -> Iterator[Entry] | None:
        part, stored = self.parts[0]
        assert isinstance(stored, FileSplit)
        if (part.start or 0) > _FEW_ROWS and stored.size() > _SMALL_BYTES:
            return None
        if self.is_quick_to_count and (
            self.left_out is None or (self.evaluation and self.evaluation.is_quick_to_count)
        ):
            return self._entries()
        if stored.size() <= _SMALL_BYTES:
            return stored.entries(part.rows_among(stored.count())[: self.limit])
        if part.start_needs_count:
            return None
        # A slice from a fixed start only grows with the file, so its rows among the first few are surely in it.
        for at_most in (count, 10 * count, _FEW_ROWS):
            rows = part.rows_among(stored.count(at_most) if part.needs_count else UNCOUNTED)
            if len(rows) >= count:
                break
        return stored.entries(rows[: self.limit]) if rows else None

    def first_rows(self, bad: BadRows, count: int) -> Iterator[Row] | None:
        """Up to `count` of the rows, quickly and without `datasets`. None if they cannot be had that way.

        They end at the first block of a large document, which is given as a whole row.
        """
        if self.evaluation:
            try:
                self.evaluation.open_quickly()
            except ShardplanError:  # reported for that source, and it decides which files are left for this one
                return None
        self._require_no_plain_overlap()
        if not self.open_quickly() or (entries := self._first_entries(count)) is None:
            return None
        return _up_to_a_block(self._mapped(itertools.islice(entries, count), bad))

    def open_quickly(self) -> bool:
        """Reads the `split` key and finds its files, if they are plain files on this machine."""
        is_plain = not needs_datasets(self.location) and os.path.exists(self.location)  # noqa: PTH110
        return bool(self.slices and is_plain and self.parts)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Points errors about the data at this source's place in the spec."""

        def moved(found: Diagnostic) -> Diagnostic:
            if found.path == "data.path":
                return found.with_path(self.key)
            if found.path.startswith("data.columns"):
                return found.with_path(found.path.replace("data.columns", self.columns_key, 1))
            return found

        try:
            yield
        except ShardplanError as error:
            raise ShardplanError(*map(moved, error.diagnostics)) from None


def _located(path: str, plan_folder: Path) -> Path | str:
    if path.startswith(HUB_PREFIX):
        return path.removeprefix(HUB_PREFIX).removeprefix("datasets/")
    return under(plan_folder, path)


def _evaluation_source(data: PlannedData, plan_folder: Path, training: list[DataSource]) -> DataSource | None:
    if data.eval is None or data.eval.is_held_out:
        return None
    location = _located(data.eval.path, plan_folder) if data.eval.path else training[0].location
    # Another split of the training data is in the same subset, and has the same columns.
    same = next((source for source in training if source.location == location), None)
    columns, columns_key = (same.columns, same.columns_key) if same else (data.columns, "data.columns")
    return DataSource(
        key="data.eval.path" if data.eval.path else "data.eval.split",
        location=location,
        subset=same.subset if same else None,
        split=data.eval.split,
        columns=data.eval.columns or columns,
        columns_key="data.eval.columns" if data.eval.columns else columns_key,
        ignored_columns=training[0].ignored_columns,
        is_evaluation=True,
    )


def sources_of(data: PlannedData, plan_folder: Path) -> list[DataSource]:
    """The sources to train on, then the source to evaluate on if that is not held out from them."""
    training = []
    for index, source in enumerate(data.training_sources):
        section = f"data.sources.{index}" if data.sources else "data"
        training.append(
            DataSource(
                key=f"{section}.path",
                location=_located(source.path, plan_folder),
                subset=source.subset,
                split=source.split,
                columns=source.columns or data.columns,
                columns_key=f"{section}.columns" if source.columns else "data.columns",
                limit=source.limit,
                ignored_columns=frozenset(map(column_name, data.ignore_columns)),
            )
        )
    if evaluation := _evaluation_source(data, plan_folder, training):
        return [*(replace(source, evaluation=evaluation) for source in training), evaluation]
    return training


def require_one_side_each(data: PlannedData, sources: Sequence[DataSource]) -> None:
    """Each source holds out some of its own rows, so a row of two sources could be on both sides."""
    # Two sources of the same rows are split alike by a fraction, if neither has lost any.
    splits_alike = bool(data.eval and data.eval.fraction) and not data.deduplicate
    for one, other in itertools.combinations(sources, 2):
        if data.deduplicate and one.columns == other.columns:  # only the first has the rows that they share
            continue
        with other.blamed():
            pairs = itertools.product(one.spans, other.spans)
            if any(ours.shares_rows(theirs, may_be_the_same=splits_alike) for ours, theirs in pairs):
                message = (
                    f"{other} repeats some rows of {one}, so a row that one holds out could be trained by the other"
                )
                raise bad_data(message, "take slices that do not meet, or give data.eval a path")
