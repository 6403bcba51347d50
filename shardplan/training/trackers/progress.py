"""What the first rank shows while it trains."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Column

from shardplan.schemas.base import GIB
from shardplan.training.trackers.metrics import Metrics

_LINES_IN_A_LOG = 100
_EVALUATED = ("eval_loss", "eval_accuracy", "eval_margin")


def _summary(metrics: Metrics) -> str:
    minutes, seconds = divmod(round(metrics["seconds_left"]), 60)
    hours, minutes = divmod(minutes, 60)
    parts = [
        f"loss {metrics['loss']:.4f}",
        *([f"accuracy {metrics['accuracy']:.2f}"] if "accuracy" in metrics else []),
        f"grad_norm {metrics['grad_norm']:.3f}",
        f"{metrics['tokens_per_second']:,.0f} tokens/s",
        *([f"MFU {metrics['mfu']:.1%}"] if "mfu" in metrics else []),
        f"{metrics['peak_memory_bytes'] / GIB:.1f} GiB",
        f"{hours}:{minutes:02}:{seconds:02} left",
    ]
    return "  ".join(parts)


@contextmanager
def show_progress(done: int, total: int) -> Iterator[Callable[[Metrics], None]]:
    """A bar on a terminal, and plain lines in a log."""
    console = Console(stderr=True, highlight=False)
    wrapping_text = TextColumn("{task.description}", table_column=Column())
    columns = (BarColumn(bar_width=12), MofNCompleteColumn(), wrapping_text)
    with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=total, completed=done)

        def show(metrics: Metrics) -> None:
            step, summary = int(metrics["step"]), _summary(metrics)
            if "eval_loss" in metrics:
                shown = (f"{name} {metrics[name]:.4f}" for name in _EVALUATED if name in metrics)
                console.print("  ".join((f"step {step}/{total}", *shown)))
            bar.update(task, completed=step, description=summary)
            if not console.is_terminal and (step in (1, total) or step % max(total // _LINES_IN_A_LOG, 1) == 0):
                console.print(f"step {step}/{total}  {summary}", soft_wrap=True)

        yield show
