"""Times shardplan and the transformers Trainer in turn, on the same examples in the same steps.

python -m benchmarks.training --model HuggingFaceTB/SmolLM2-135M --data train.jsonl
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import AutoTokenizer

from shardplan import compile_file
from shardplan.schemas.spec import Columns
from shardplan.training.encoding import encode_rows
from shardplan.training.rows import BadRows
from shardplan.training.sources import DataSource

PEERS = ("default", "tuned-ddp", "tuned-fsdp", "tuned-tensor", "tuned-expert")
WARM_UP_STEPS = 2


@dataclass(frozen=True)
class Timing:
    tokens_per_second: float
    first_loss: float
    seconds_to_first_step: float
    resident_gib: float


def write_examples(settings: argparse.Namespace, file: Path) -> None:
    """Tokenised once for all contenders."""
    tokenizer = AutoTokenizer.from_pretrained(settings.model)
    source, bad = DataSource("data.path", settings.data, None, None, Columns()), BadRows(stop_at_first=True)
    examples = [example for _, example in encode_rows(source.rows(bad), lambda: tokenizer, bad)]
    length, needed = settings.max_length, settings.batch_size * settings.steps
    rows = [{"input_ids": each.input_ids[:length], "labels": each.labels[:length]} for each in examples]
    if settings.full_length:
        stream = [token for each in examples for token in each.input_ids]
        pieces = (stream[start : start + length] for start in range(0, len(stream) - length, length))
        rows = [{"input_ids": piece, "labels": piece} for piece in pieces]
    file.write_text("".join(json.dumps(rows[index % len(rows)]) + "\n" for index in range(needed)))


def shardplan_arguments(settings: argparse.Namespace, data: Path, output: Path) -> list[str]:
    spec = {
        "model": {"source": settings.model},
        "cluster": {"devices_per_node": settings.ranks, "device": settings.device},
        "parallel": json.loads(settings.parallel) if settings.parallel else "auto",
        "adapter": {"scheme": "lora", "rank": 16, "targets": settings.targets} if settings.adapter == "lora" else None,
        "data": {"path": str(data), "max_length": settings.max_length, "shuffle": False},
        "train": {"batch_size": settings.batch_size, "steps": settings.steps, "optimizer": {"lr": 1e-4}},
        "output": str(output),
    }
    (output / "spec.json").write_text(json.dumps(spec))
    compile_file(output / "spec.json", output / "plan.json").unwrap()
    return ["-m", "shardplan", "run", str(output / "plan.json")]


def peer_arguments(peer: str, settings: argparse.Namespace, data: Path, output: Path) -> list[str]:
    job = {key: getattr(settings, key) for key in ("model", "adapter", "targets", "batch_size", "steps", "device")}
    return ["-m", "benchmarks.trainer_peer", json.dumps(job | {"peer": peer, "data": str(data), "output": str(output)})]


def time_contender(name: str, settings: argparse.Namespace, data: Path) -> Timing:
    log = None if settings.verbose else subprocess.DEVNULL
    with TemporaryDirectory() as folder:
        output, metrics = Path(folder), Path(folder, "metrics.jsonl")
        arguments = (
            shardplan_arguments(settings, data, output)
            if name == "shardplan"
            else peer_arguments(name, settings, data, output)
        )
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={settings.ranks}"]
        started, first_step = time.perf_counter(), None
        process = subprocess.Popen([*launcher, *arguments], stdout=log, stderr=log)
        while (ended := os.wait4(process.pid, os.WNOHANG))[0] == 0:
            if first_step is None and metrics.exists() and metrics.stat().st_size:
                first_step = time.perf_counter() - started
            time.sleep(0.05)
        if ended[1] or first_step is None:
            raise SystemExit(f"{name} failed; --verbose shows why")
        steps = [json.loads(line) for line in metrics.read_text().splitlines()]
    timed = steps[WARM_UP_STEPS:]
    speed = sum(step["tokens"] for step in timed) / sum(step["seconds"] for step in timed)
    return Timing(speed, steps[0]["loss"], first_step - steps[0]["seconds"], ended[2].ru_maxrss / 2**20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--data", type=Path, default=Path("examples/calendar.jsonl"))
    parser.add_argument("--adapter", choices=("lora", "none"), default="lora")
    parser.add_argument("--targets", nargs="+", default=["all"], help="`all`, or module names")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS[:3])
    parser.add_argument("--parallel", help='for shardplan, as in {"shard": 2}; default: auto')
    parser.add_argument("--full-length", action="store_true", help="cut the data into plain text of max-length")
    parser.add_argument("--device", default="cpu", help="as in a spec: cpu, h100-80gb, ...")
    parser.add_argument("--verbose", action="store_true")
    for name, default in (("ranks", 2), ("batch-size", 16), ("max-length", 512), ("steps", 10), ("repeats", 1)):
        parser.add_argument(f"--{name}", type=int, default=default)
    settings = parser.parse_args()
    timings: dict[str, list[Timing]] = {name: [] for name in ("shardplan", *settings.peers)}
    with TemporaryDirectory() as folder:
        write_examples(settings, data := Path(folder, "examples.jsonl"))
        for _ in range(settings.repeats):
            for name, runs in timings.items():
                runs.append(time_contender(name, settings, data))
    medians = {
        name: Timing(*map(statistics.median, zip(*(vars(run).values() for run in runs), strict=True)))
        for name, runs in timings.items()
    }
    print(
        "| | tokens/s | shardplan's ratio | first loss | launch to first step, s | largest process, GiB |\n"
        + "|---" * 6
        + "|"
    )
    for name, each in medians.items():
        ratio = medians["shardplan"].tokens_per_second / each.tokens_per_second
        figures = (
            f"{each.tokens_per_second:.0f} | {ratio:.2f} | {each.first_loss:.3f} | {each.seconds_to_first_step:.1f}"
        )
        print(f"| {name} | {figures} | {each.resident_gib:.2f} |")


if __name__ == "__main__":
    main()
