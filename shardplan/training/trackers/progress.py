"""What the first rank shows while it trains."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_LINES_IN_A_LOG = 100


@contextmanager
def show_progress(done: int, total: int) -> Iterator[Callable[[Mapping[str, float]], None]]:
    """A bar on a terminal, and plain lines in a log."""
    console = Console(stderr=True, highlight=False)
    columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}"))
    with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=total, completed=done)

        def show(metrics: Mapping[str, float]) -> None:
            step = int(metrics["step"])
            speed = metrics["tokens"] / metrics["seconds"]
            summary = f"loss {metrics['loss']:.4f}  grad_norm {metrics['grad_norm']:.3f}  {speed:,.0f} tokens/s"
            if "eval_loss" in metrics:
                console.print(f"step {step}/{total}  eval_loss {metrics['eval_loss']:.4f}")
            bar.update(task, completed=step, description=summary)
            if not console.is_terminal and (step in (1, total) or step % max(total // _LINES_IN_A_LOG, 1) == 0):
                console.print(f"step {step}/{total}  {summary}")

        yield show
