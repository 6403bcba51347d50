"""Times every mesh that fits on CPU ranks, and shows where the choice of `parallel: auto` comes.

A second table has context and pipeline parallelism beside FSDP.

python -m benchmarks.layouts [--ranks 2]
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.measure import header, row, torchrun
from benchmarks.memory_cases import MODELS, Case
from shardplan.schemas.mesh import Parallel
from shardplan.schemas.plan.estimates import Candidate
from shardplan.schemas.spec import Spec

_LORA = {"adapter": {"scheme": "lora"}}
_AUTO = {"activation_checkpointing": "auto"}
JOBS = {
    "dense, full, short step": Case(MODELS["wide qwen2"], {}, 128, 4),
    "dense, full, long step": Case(MODELS["qwen2"], {}, 512, 16),
    "dense, LoRA": Case(MODELS["wide qwen2"], {}, 256, 8, _LORA),
    "large vocabulary, full": Case(MODELS["wordy qwen2"], {}, 128, 8),
    "mixture of experts, full": Case(
        MODELS["granitemoe"] | {"num_local_experts": 32, "num_hidden_layers": 4}, {}, 128, 8
    ),
    "one long example, full": Case(MODELS["qwen2"], {}, 4096, 1),
}
_COMPARED_AXES = ("shard", "context", "pipeline")


def _pinned(spec: Spec, candidate: Candidate) -> Spec:
    """The spec that compiles to this candidate."""
    sharding = {
        "keep_gathered": candidate.keep_gathered,
        "defer_reduction": candidate.defer_reduction,
        "pipeline_stages": candidate.stages or None,
    }
    sections = {
        "parallel": candidate.parallel,
        "sharding": spec.sharding.model_copy(update=sharding),
        "train": spec.train.model_copy(update={"micro_batch_tokens": candidate.micro_batch_tokens}),
    }
    return spec.model_copy(update=sections)


def _run_on_ranks(names: list[str], rounds: int, precision: str, results: Path) -> None:
    import torch.distributed as dist

    from shardplan import apply_plan, compile_plan
    from shardplan.compiler.compile import resolve_job, resolver
    from shardplan.compiler.search.listing import fastest
    from shardplan.compiler.search.space import with_parallel
    from shardplan.models.locks import load_lock
    from shardplan.runtime.quiet import quietly
    from shardplan.training.objectives import objective_for
    from shardplan.training.step import accumulate_gradients
    from shardplan.verification.peak_memory import largest_batch

    def seconds_of_a_step(sharded, forward) -> float:
        batch = largest_batch(sharded.plan, most_micro_batches=sharded.plan.training.batch_size)
        dist.barrier()
        started = time.perf_counter()
        accumulate_gradients(sharded, forward, batch)
        sharded.step()
        return time.perf_counter() - started

    dist.init_process_group("gloo")
    for name in names:
        with TemporaryDirectory() as folder, quietly():
            spec = JOBS[name].write(Path(folder))
            cluster = spec.cluster.model_copy(update={"devices_per_node": dist.get_world_size()})
            train = spec.train.model_copy(update=_AUTO)
            spec = spec.model_copy(
                update={"cluster": cluster, "parallel": "auto", "train": train, "precision": precision}
            )
            lock = load_lock(spec.model, Path(folder))
            candidates = fastest(resolve_job(spec, lock).unwrap(), resolver(lock), count=100)
            specs = {each.parallel: _pinned(spec, each) for each in candidates}
            for axis in _COMPARED_AXES:  # the search leaves out what cannot win
                parallel = Parallel(**{axis: dist.get_world_size()})
                specs.setdefault(parallel, with_parallel(spec, parallel))
            models = [apply_plan(compile_plan(each, lock).unwrap()) for each in specs.values()]
        forwards = [objective_for(each) for each in models]
        # In turn, so that a busy spell of the machine slows them all alike. The first round warms up.
        times = [list(map(seconds_of_a_step, models, forwards)) for _ in range(rounds + 1)][1:]
        rows = [
            [parallel.model_dump(), model.plan.speed.step_seconds, statistics.median(its)]
            for parallel, model, its in zip(specs, models, zip(*times, strict=True), strict=True)
        ]
        if dist.get_rank() == 0:
            with results.open("a") as file:
                print(json.dumps([name, rows]), file=file)
    dist.destroy_process_group()


def _label(degrees: dict[str, int]) -> str:
    return " x ".join(f"{axis} {degree}" for axis, degree in degrees.items() if degree > 1)


def _report_choices(jobs: list, verbose: bool) -> None:
    header("job", "meshes", "auto", "its step, s", "fastest", "auto is slower by")
    for name, rows in jobs:
        (chosen, _, seconds), (best, _, least) = rows[0], min(rows, key=lambda each: each[2])
        row(name, len(rows), _label(chosen), f"{seconds:.2f}", _label(best), f"{seconds / least - 1:.0%}")
        for degrees, predicted, measured in rows if verbose else ():
            print(f"    {_label(degrees):40} predicted {predicted:.3f}  measured {measured:.3f}")


def _report_axes(jobs: list, ranks: int) -> None:
    labels = [_label({axis: ranks}) for axis in _COMPARED_AXES]
    header("A step, s (predicted)", *labels)
    for name, rows in jobs:
        times = {_label(degrees): f"{measured:.2f} ({predicted:.2f})" for degrees, predicted, measured in rows}
        row(name, *(times[label] for label in labels))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5, help="timed steps of each mesh")
    parser.add_argument("--precision", choices=("bf16", "fp32"), default="bf16")
    parser.add_argument("--only", default="", help="part of a job's name")
    parser.add_argument("--verbose", action="store_true", help="show every mesh")
    parser.add_argument("--results", type=Path, help=argparse.SUPPRESS)
    settings = parser.parse_args()
    if settings.results:
        names = [name for name in JOBS if settings.only in name]
        _run_on_ranks(names, settings.rounds, settings.precision, settings.results)
        return
    with TemporaryDirectory() as folder:
        results = Path(folder, "results")
        subprocess.run(
            torchrun(settings.ranks, "-m", "benchmarks.layouts", *sys.argv[1:], f"--results={results}"), check=True
        )
        jobs = [json.loads(line) for line in results.read_text().splitlines()]
    _report_choices(jobs, settings.verbose)
    _report_axes(jobs, settings.ranks)


if __name__ == "__main__":
    main()
