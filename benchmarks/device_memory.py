"""Predicted against allocated memory on one device: `python -m benchmarks.device_memory gpu`."""

import argparse
import gc
import re
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.distributed as dist

from benchmarks.machine import cluster_of
from benchmarks.measure import MIB, header, row
from benchmarks.memory_cases import Case, case
from shardplan import apply_plan, compile_spec
from shardplan.training.objectives import objective_for
from shardplan.training.step import accumulate_gradients
from shardplan.verification.peak_memory import largest_batch, peak_of_two_steps

TOLERANCE = 0.1
CASES = dict(
    [
        *(
            case("wide qwen2", {}, 2048, 4, *options, num_hidden_layers=16)
            for options in ((), ("lora",), ("checkpointed",), ("qlora",), ("fp32",))
        ),
        case("gemma2", {}, 4096, 8, num_hidden_layers=16),
        case("olmoe", {}, 4096, 8, num_hidden_layers=16),
    ]
)


def missing_package(name: str) -> str | None:
    return "bitsandbytes" if "qlora" in name and not find_spec("bitsandbytes") else None


def predicted_and_allocated(job: Case, device: str, folder: Path) -> tuple[int, int]:
    """Bytes of tensors at the peak of two steps. A CPU takes short examples."""
    length = 128 if device == "cpu" else job.length
    spec = replace(job, length=length, sections=job.sections | {"cluster": cluster_of(device, 1)}).write(folder)
    plan = compile_spec(spec, folder).unwrap()
    if device == "cpu":
        return plan.memory.peak_bytes, peak_of_two_steps(apply_plan(plan, folder))
    gc.collect()
    before = torch.cuda.memory_allocated()
    sharded = apply_plan(plan, folder)
    for step in range(3):
        if step == 1:  # compiling the loss and flex attention allocates too
            torch.cuda.reset_peak_memory_stats()
        accumulate_gradients(sharded, objective_for(sharded), largest_batch(plan))
        sharded.step()
    return plan.memory.peak_bytes, torch.cuda.max_memory_allocated() - before


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.device_memory", description=__doc__)
    parser.add_argument("device")
    parser.add_argument("--only", default="", help="a regular expression for the names of the rows")
    settings = parser.parse_args()
    header("Job", "Predicted, MiB", "Allocated, MiB", "Error")
    errors = []
    for name in filter(re.compile(settings.only).search, CASES):
        if package := missing_package(name):
            row(name, f"skipped: needs {package}", "", "")
            continue
        with TemporaryDirectory() as folder:
            predicted, allocated = predicted_and_allocated(CASES[name], settings.device, Path(folder))
        errors.append(predicted / allocated - 1)
        row(name, f"{predicted / MIB:,.0f}", f"{allocated / MIB:,.0f}", f"{errors[-1]:+.1%}")
    if dist.is_initialized():
        dist.destroy_process_group()
    if any(abs(error) > TOLERANCE for error in errors):
        raise SystemExit(f"a prediction is off by more than {TOLERANCE:.0%}")


if __name__ == "__main__":
    main()
