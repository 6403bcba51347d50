"""Writes each step's metrics to metrics.jsonl, on the first rank."""

import itertools
import json
import math
from collections.abc import Callable, Mapping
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


def log_metrics(file: Path, done: int) -> Callable[[Metrics], None]:
    with writing(file):
        _forget_after(file, done)

    def log(metrics: Metrics) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        with writing(file), file.open("a") as lines:
            lines.write(json.dumps(finite) + "\n")

    return log
