"""Whole DPO runs beside TRL's DPOTrainer: from the launch, through the reference pass, to the saved model.

python -m benchmarks.preference rows.jsonl [--columns question answer] [--peers '1 a pass, precomputed' ...]
"""

import argparse
import json
import os
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.machine import faster_precision
from benchmarks.measure import header, row, source_of, torchrun, write_spec
from benchmarks.work import LORA_RANK

_PEERS = (
    "1 a pass",
    "1 a pass, precomputed, kept memory",
    "1 a pass, kept memory",
    "2 a pass, precomputed, kept memory",
    "1 a pass, kept memory, compiled",
)


class Run(NamedTuple):
    seconds: float
    peak_gib: float
    """The resident memory of the largest process."""
    last_loss: float


def _pairs(file: Path, columns: list[str], count: int) -> list[dict[str, str]]:
    """The rejected answer is another row's, of the nearest length, so that a peer pads as little as it can."""
    rows = [[json.loads(line)[name] for name in columns] for line in file.read_text().splitlines()][:count]
    by_length = sorted(range(len(rows)), key=lambda at: len(rows[at][1]))
    other = {at: by_length[min(place ^ 1, len(rows) - 2 + place % 2)] for place, at in enumerate(by_length)}
    return [
        {"prompt": f"{prompt.strip()}\n", "chosen": answer.strip(), "rejected": rows[other[at]][1].strip()}
        for at, (prompt, answer) in enumerate(rows)
    ]


def _launch(ranks: int, output: Path, *arguments: object) -> Run:
    output.mkdir()
    with (log := output.with_suffix(".log")).open("w") as printed:
        started = time.perf_counter()
        process = subprocess.Popen(torchrun(ranks, *arguments), stdout=printed, stderr=printed)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(log.read_text()[-3000:])
    last = json.loads((output / "metrics.jsonl").read_text().splitlines()[-1])
    return Run(time.perf_counter() - started, usage.ru_maxrss / 2**20, last["loss"])


def _compare(settings: argparse.Namespace, has_lora: bool, folder: Path) -> None:
    pairs = _pairs(settings.rows, settings.columns, settings.pairs)
    (folder / "pairs.jsonl").write_text("".join(json.dumps(each) + "\n" for each in pairs))
    spec = write_spec(
        folder / "spec.json",
        model={"source": source_of(settings.model)},
        cluster={"device": "cpu", "devices_per_node": settings.ranks},
        precision=settings.precision,
        objective={"name": "dpo", "beta": 0.1},
        adapter={"scheme": "lora", "rank": LORA_RANK} if has_lora else None,
        data={"path": folder / "pairs.jsonl", "max_length": settings.max_length, "shuffle": False},
        train={"batch_size": settings.batch_size, "optimizer": {"lr": 1e-5 if has_lora else 1e-6}},
        output=folder / "ours",
    )
    subprocess.run(["shardplan", "compile", spec, "-o", folder / "plan.json"], check=True, capture_output=True)
    ours = _launch(settings.ranks, folder / "ours", "-m", "shardplan", "run", folder / "plan.json")

    def show(name: str, run: Run) -> None:
        figures = (f"{len(pairs) / run.seconds:.2f}", f"{run.seconds / ours.seconds:.2f}x", f"{run.peak_gib:.2f}")
        row("LoRA" if has_lora else "full", name, f"{run.seconds:.0f}", *figures, f"{run.last_loss:.4f}")

    show("shardplan", ours)
    for number, name in enumerate(settings.peers):
        output = folder / f"peer-{number}"
        show(f"TRL, {name}", _launch(settings.ranks, output, "-m", "benchmarks.dpo_peer", name, spec, output))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("rows", type=Path, help="JSONL, with a prompt and an answer in each row")
    add("--columns", nargs=2, default=["prompt", "completion"])
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--jobs", nargs="+", choices=("LoRA", "full"), default=["LoRA", "full"])
    add("--peers", nargs="*", default=_PEERS, help="'N a pass', with any of: precomputed, kept memory, compiled")
    add("--pairs", type=int, default=160)
    add("--batch-size", type=int, default=16)
    add("--max-length", type=int, default=512)
    add("--ranks", type=int, default=2)
    add("--precision", choices=("fp32", "bf16"), default=faster_precision("cpu"))
    settings = parser.parse_args()
    header("Job", "Contender", "Seconds", "Pairs/s", "Its time against ours", "Peak resident, GiB", "Last loss")
    for job in settings.jobs:
        with TemporaryDirectory() as folder:
            _compare(settings, job == "LoRA", Path(folder))


if __name__ == "__main__":
    main()
