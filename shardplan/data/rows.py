"""A row of data, and the collecting of errors in rows. Nothing here imports torch."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic, ShardplanError

_MOST_BAD_ROWS_SHOWN = 10


@dataclass(frozen=True)
class Row:
    fields: Mapping[str, object]
    """By lower-case column name, without those that are null."""
    place: str
    """Such as `train.jsonl, line 7`."""
    continues: bool = False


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


def make_row(value: object, place: str) -> Row:
    if not isinstance(value, dict):
        raise bad_data(f"{place}: a row must be an object", 'write each row as in {"text": "..."}')
    fields = {column_name(key): field for key, field in value.items() if field is not None}
    if len(fields) < sum(field is not None for field in value.values()):
        raise bad_data(f"{place} has two columns that differ only in case: {listed(value)}", "rename one")
    return Row(fields, place)


def nothing_to_hold_out() -> ShardplanError:
    message = "the data has one example, so none can be held out"
    return ShardplanError(codes.BAD_DATA.at("data.eval.fraction", message, "remove data.eval"))
