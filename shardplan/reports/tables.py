"""The table type that `explain`, its HTML page and `diff` share, and its rendering as text."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from shardplan.reports.diagnostics import printable


@dataclass(frozen=True)
class Table:
    title: str
    columns: tuple[str, ...]
    """Empty for a list of names and values."""
    rows: Sequence[tuple[str, ...]]
    """The first cell names the row."""
    note: str = ""


def aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield printable("  " + "  ".join(map(str.ljust, row, widths))).rstrip()


def as_text(tables: Iterable[Table]) -> str:
    def lines(table: Table) -> Iterator[str]:
        yield table.title
        yield from aligned([table.columns, *table.rows] if table.columns else table.rows)
        if table.note:
            yield printable(f"  {table.note}")

    return "\n\n".join("\n".join(lines(table)) for table in tables)
