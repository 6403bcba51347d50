"""What is shown while a source is tokenised."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from shardplan.data.sources import DataSource

_SECONDS_BEFORE_BAR = 1
_SECONDS_BETWEEN_LINES = 30


@contextmanager
def show_rows(source: DataSource) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal, and a line now and then in a log. Small data shows neither."""
    console = Console(stderr=True, highlight=False)
    columns = (TextColumn("tokenising"), BarColumn(), MofNCompleteColumn(), TextColumn("rows"), TimeRemainingColumn())
    bar = Progress(*columns, console=console, transient=True)
    task = bar.add_task("", total=None)
    done = 0
    last_shown = time.monotonic()

    def advance(rows: int) -> None:
        nonlocal done, last_shown
        done += rows
        bar.advance(task, rows)
        waited = time.monotonic() - last_shown
        if console.is_terminal and not bar.live.is_started and waited > _SECONDS_BEFORE_BAR:
            bar.start()
            bar.update(task, total=source.count())
        elif not console.is_terminal and waited > _SECONDS_BETWEEN_LINES:
            print(f"tokenised {done:,} rows", file=sys.stderr)
            last_shown = time.monotonic()

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
