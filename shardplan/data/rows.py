"""A row of data, and the collecting of errors in rows. Nothing here imports torch."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic, ShardplanError
from shardplan.schemas.spec.data import Columns

_MOST_BAD_ROWS_SHOWN = 10


@dataclass(frozen=True, slots=True)
class Row:
    fields: Mapping[str, object]
    """By lower-case column name, without those that are null."""
    place: str
    """Such as `train.jsonl, line 7`."""
    continues: bool = False
    """The row is a block of a large document, whose text goes on in the next row."""
    is_formatted: bool = False
    """Its prompt and its answers were built by `data.columns.format`."""


Entry = Row | ShardplanError | None
"""What a reader makes of one row: the row, the reason that it is bad, or None if it was asked to skip it."""


@dataclass(frozen=True)
class ReadOptions:
    columns: Columns = field(default_factory=Columns)
    """Tells a table's reader which line is the header, and which cells are JSON."""
    ignored: frozenset[str] = frozenset()
    """The lower-case names of columns to leave out."""


def bad_data(message: str, hint: str) -> ShardplanError:
    return ShardplanError(codes.BAD_DATA.at("data.path", message, hint))


class BadRows:
    """Collects what is wrong with rows, so that one pass reports them all."""

    def __init__(self, stop_at_first: bool = False) -> None:
        self._stop_at_first = stop_at_first
        self._shown: list[Diagnostic] = []
        self._count = 0

    def __bool__(self) -> bool:
        return self._count > 0

    def add(self, error: ShardplanError) -> None:
        """Records an error in one row. Any other error is raised."""
        if self._stop_at_first or error.diagnostics[0].code != codes.BAD_DATA.slug:
            raise error
        self._count += 1
        if self._count <= _MOST_BAD_ROWS_SHOWN:
            self._shown += error.diagnostics

    def passing(self, entries: Iterable[Entry]) -> Iterator[Row]:
        """The good rows. The errors of the others are recorded."""
        for entry in entries:
            if isinstance(entry, Row):
                yield entry
            elif entry is not None:
                self.add(entry)

    def stop_if_any(self) -> None:
        if (more := self._count - _MOST_BAD_ROWS_SHOWN) > 0:
            raise ShardplanError(*self._shown, *bad_data(f"{more:,} more rows are bad", "fix these first").diagnostics)
        if self._shown:
            raise ShardplanError(*self._shown)


def column_name(written: str) -> str:
    return written.strip().lower()


def listed(names: Iterable[str]) -> str:
    text = ", ".join(names) or "(none)"
    return text if len(text) <= 200 else f"{text[:200]}..."


def make_entry(value: object, place: str, ignored: frozenset[str]) -> Row | ShardplanError:
    if not isinstance(value, dict):
        return bad_data(f"{place}: a row must be an object", 'write each row as in {"text": "..."}')
    named = ((column_name(key), cell) for key, cell in value.items() if cell is not None)
    kept = [(name, cell) for name, cell in named if name not in ignored]
    if len(fields := dict(kept)) < len(kept):
        return bad_data(f"{place} has two columns that differ only in case: {listed(value)}", "rename one")
    return Row(fields, place)


def nothing_to_hold_out() -> ShardplanError:
    message = "the data has one usable row in each source, so none can be held out"
    return ShardplanError(codes.BAD_DATA.at("data.eval.fraction", message, "remove data.eval"))
