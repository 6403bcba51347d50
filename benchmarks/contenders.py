"""Runs one contender, shardplan or a peer, under torchrun and reads what it measured."""

import json
import re
import subprocess
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.measure import torchrun, write_spec
from benchmarks.work import Work
from shardplan import compile_file
from shardplan.schemas.base import GIB

# A peer that runs out of memory takes these in turn, the cheapest first.
_MEMORY_SAVERS = ("4 passes", "checkpointing")
_NOTE = re.compile(r"(^the device preflight took .*|(?<=; )predicted: .*|^.* failed its test.*|^FA\d is not .*)$", re.M)


class RunFailed(Exception):
    """Holds all that the run printed."""


@dataclass(frozen=True)
class Run:
    step_seconds: list[float]
    first_loss: float
    through_first_step: float
    peak_gib: float
    notes: list[str]


def _launch(work: Work, folder: Path, *arguments: object) -> Run:
    metrics, log = folder / "metrics.jsonl", folder / "log"
    started, first_step = time.perf_counter(), None
    with log.open("w") as printed:
        process = subprocess.Popen(torchrun(work.ranks, *arguments), stdout=printed, stderr=printed)
        while process.poll() is None:
            time.sleep(0.05)
            if first_step is None and metrics.exists() and metrics.stat().st_size:
                first_step = time.perf_counter() - started
    if process.returncode or first_step is None:
        raise RunFailed(log.read_text())
    steps = [json.loads(line) for line in metrics.read_text().splitlines()]
    return Run(
        step_seconds=[step["seconds"] for step in steps],
        first_loss=steps[0]["loss"],
        through_first_step=first_step,
        peak_gib=steps[-1]["peak_memory_bytes"] / GIB,
        notes=_NOTE.findall(log.read_text()),
    )


def run_shardplan(work: Work, settings: dict, overrides: Sequence[str] = ()) -> Run:
    """`overrides` are as for `--set`."""
    with TemporaryDirectory() as name:
        folder = Path(name)
        spec = write_spec(folder / "spec.json", **work.spec(**settings), output=folder)
        compile_file(spec, folder / "plan.json", overrides=overrides).unwrap()
        return _launch(work, folder, "-m", "benchmarks.shardplan_rank", "run", folder / "plan.json")


def run_peer(work: Work, peer: str, savers: tuple[str, ...] = _MEMORY_SAVERS) -> Run:
    with TemporaryDirectory() as name:
        file = write_spec(Path(name, "work.json"), **asdict(work))
        try:
            return _launch(work, file.parent, "-m", "benchmarks.trainer_peer", peer, file)
        except RunFailed as failure:
            if "OutOfMemoryError" not in str(failure) or not savers:
                raise
    run = run_peer(work, f"{peer}, {savers[0]}", savers[1:])
    return replace(run, notes=[f"took `{savers[0]}` to fit in memory", *run.notes])
