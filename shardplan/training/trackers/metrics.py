"""Writes each step's metrics, on the first rank."""

import itertools
import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from shardplan.files.durable import writing

Metrics = Mapping[str, float]


def _is_complete_and_not_after(line: bytes, step: int) -> bool:
    try:
        return line.endswith(b"\n") and bool(json.loads(line)["step"] <= step)
    except (ValueError, KeyError, TypeError):
        return False


def _forget_after(file: Path, step: int) -> None:
    """Removes the lines after `step`, since those steps will run again. A kill may also have left half a line."""
    with file.open("a+b") as lines:
        lines.seek(0)
        kept = itertools.takewhile(lambda line: _is_complete_and_not_after(line, step), lines)
        lines.truncate(sum(map(len, kept)))


@contextmanager
def log_metrics(file: Path, done: int, tensorboard: Path | None) -> Iterator[Callable[[Metrics], None]]:
    with ExitStack() as stack:
        with writing(file):
            _forget_after(file, done)
            if tensorboard:
                from torch.utils.tensorboard import SummaryWriter

                board = stack.enter_context(SummaryWriter(str(tensorboard), purge_step=done + 1, flush_secs=10))

        def log(metrics: Metrics) -> None:
            finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
            with writing(file), file.open("a") as lines:
                lines.write(json.dumps(finite) + "\n")
            if tensorboard:
                for name in metrics.keys() - {"step"}:
                    board.add_scalar(name, metrics[name], metrics["step"])

        yield log
