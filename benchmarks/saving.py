"""How long a checkpoint stalls `shardplan run`, written in the background and in the foreground.

python -m benchmarks.saving MODEL DATA.jsonl
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.measure import SHARDPLAN, header, row, source_of, write_spec

_JOBS = {"Full": None, "LoRA": {"scheme": "lora"}}


def _steps(spec: Path) -> list[tuple[float, float]]:
    """Runs the job. For each step, the time at which it was reported and its own seconds."""
    metrics, steps = spec.with_name("out") / "metrics.jsonl", []
    with subprocess.Popen([*SHARDPLAN, "run", spec], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
            steps += [(time.perf_counter(), json.loads(line)["seconds"]) for line in lines[len(steps) :]]
            time.sleep(0.01)
    if process.returncode:
        sys.exit(f"{spec} failed")
    return steps


def stalls(settings: argparse.Namespace, adapter: dict | None, **train: object) -> tuple[float, float, float]:
    """The median pause between two steps that a save makes, a step's time, and what a save adds to the next steps."""
    every = settings.every
    with TemporaryDirectory() as folder:
        spec = write_spec(
            Path(folder, "job.json"),
            model={"source": source_of(settings.model)},
            cluster={"device": "cpu", "devices_per_node": settings.ranks},
            parallel={"shard": settings.ranks},
            precision="fp32",
            adapter=adapter,
            # One row, so that every step is the same work.
            data={"path": str(Path(folder, "row.jsonl")), "max_length": 128},
            train={"batch_size": 4, "steps": (settings.saves + 1) * every, "checkpoint_every": every, **train},
            output="out",
        )
        Path(folder, "row.jsonl").write_text(settings.data.read_text().partition("\n")[0])
        steps = _steps(spec)
    after_saves = range(every, len(steps), every)
    pauses = [steps[at][0] - steps[at - 1][0] - steps[at][1] for at in after_saves]
    undisturbed = statistics.median(steps[at - 1][1] for at in after_saves)
    slowed = [sum(seconds - undisturbed for _, seconds in steps[at : at + every]) for at in after_saves]
    return statistics.median(pauses), undisturbed, statistics.median(slowed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--every", type=int, default=6, help="steps between two saves")
    parser.add_argument("--saves", type=int, default=3)
    settings = parser.parse_args()
    header("Job", "Written in the", "Training pauses, s", "A step, s", "Later steps are slower by, s")
    for name, adapter in _JOBS.items():
        for place in ("background", "foreground"):
            figures = stalls(settings, adapter, background_checkpoints=place == "background")
            row(name, place, *(f"{each:.2f}" for each in figures))


if __name__ == "__main__":
    main()
