"""What the benchmarks share: starting processes, timing them and printing tables."""

import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

MIB = 2**20
SHARDPLAN = (sys.executable, "-m", "shardplan")


def torchrun(ranks: int, *arguments: object) -> list[str]:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    return [*launcher, *map(str, arguments)]


def run(*command: object, **variables: str) -> str:
    """Returns what it printed."""
    result = subprocess.run(list(map(str, command)), env=os.environ | variables, capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(f"{' '.join(result.args)} failed:\n{result.stdout[-2000:]}{result.stderr[-4000:]}")
    return result.stdout


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def medians_in_turn(works: Mapping[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    """In turn, so that a busy spell of the machine slows them all alike."""
    rounds = [[seconds_of(work) for work in works.values()] for _ in range(repeats)]
    return dict(zip(works, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def memory_status(field: str) -> int:
    """Of this process, in bytes."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def write_spec(file: Path, **sections: object) -> Path:
    file.write_text(json.dumps(sections, default=str))
    return file


def source_of(model: str) -> str:
    """As a spec in another folder must name it."""
    return str(Path(model).resolve()) if Path(model).exists() else model


def name_of(model: str) -> str:
    return Path(model).name.rpartition("--")[2]


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def header(*columns: str) -> None:
    print()
    row(*columns)
    print("|---" * len(columns) + "|")
