"""Holds the memory estimate against the tensors of real steps on CPU ranks, and against resident memory.

python -m benchmarks.memory [--only TEXT]
"""

import argparse
import json
import os
import re
import statistics
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.measure import MIB, memory_status, torchrun
from benchmarks.memory_cases import CASES, RESIDENT_CASES, Case


def _run_on_ranks(names: list[str], results: Path, resident: bool) -> None:
    import torch
    import torch.distributed as dist

    from shardplan import apply_plan, compile_spec
    from shardplan.runtime.quiet import quietly
    from shardplan.training.objectives import objective_for
    from shardplan.training.step import accumulate_gradients
    from shardplan.verification.peak_memory import largest_batch, peak_of_two_steps

    def plan_of(case: Case):
        with TemporaryDirectory() as folder:
            return compile_spec(case.write(Path(folder)), Path(folder)).unwrap()

    def resident_growth(plan) -> int:
        """With no tracker in the way."""
        before = memory_status("VmRSS")
        Path("/proc/self/clear_refs").write_text("5")
        sharded = apply_plan(plan)
        forward = objective_for(sharded)
        for _ in range(2):
            accumulate_gradients(sharded, forward, largest_batch(plan))
            sharded.step()
        return memory_status("VmHWM") - before

    dist.init_process_group("gloo")
    for name in names:
        with quietly():
            plan = plan_of((CASES | RESIDENT_CASES)[name])
            peak = torch.tensor(resident_growth(plan) if resident else peak_of_two_steps(apply_plan(plan)))
        dist.all_reduce(peak, dist.ReduceOp.MAX)
        if dist.get_rank() == 0:
            with results.open("a") as file:
                print(json.dumps([name, plan.memory.peak_bytes, peak.item(), plan.memory.at_peak.when]), file=file)
    dist.destroy_process_group()


def _launch(ranks: int, names: list[str], results: Path, resident: bool) -> None:
    # Large blocks then go back to the system when they are freed, as they go back to a GPU's allocator.
    environment = os.environ | {"OMP_NUM_THREADS": "1", "MALLOC_MMAP_THRESHOLD_": "65536"} if resident else None
    worker = ["-m", "benchmarks.memory", "--worker", json.dumps([names, str(results), resident])]
    subprocess.run(torchrun(ranks, *worker), check=True, env=environment)


def _report(results: Path, measure: str) -> None:
    rows = [json.loads(line) for line in results.read_text().splitlines()]
    errors = [estimate / measured - 1 for _, estimate, measured, _ in rows]
    print(f"| case | estimate, MiB | {measure}, MiB | error | the peak is in |\n|---|---|---|---|---|")
    for (name, estimate, measured, when), error in zip(rows, errors, strict=True):
        print(f"| {name} | {estimate / MIB:.1f} | {measured / MIB:.1f} | {error:+.1%} | {when} |")
    median = statistics.median(map(abs, errors))
    print(f"\n{len(rows)} cases: median error {median:.1%}, from {min(errors):+.1%} to {max(errors):+.1%}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    settings = parser.parse_args()
    if settings.worker:
        names, results, resident = json.loads(settings.worker)
        _run_on_ranks(names, Path(results), resident)
        return
    for cases, resident in ((CASES, False), (RESIDENT_CASES, True)):
        chosen = {name: case for name, case in cases.items() if re.search(settings.only, name)}
        by_ranks = [[name for name in chosen if chosen[name].ranks == count] for count in (1, 2, 4)]
        with TemporaryDirectory() as folder:
            results = Path(folder, "results")
            # Resident memory needs a fresh process for each case.
            for names in ([name] for name in chosen) if resident else filter(None, by_ranks):
                _launch(chosen[names[0]].ranks, names, results, resident)
            if chosen:
                _report(results, "resident" if resident else "tensors")


if __name__ == "__main__":
    main()
