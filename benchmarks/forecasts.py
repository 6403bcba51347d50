"""Holds the predicted speed against runs that other projects have published. It needs no GPU.

python -m benchmarks.forecasts MODEL_FOLDER...
"""

import argparse
import math
import statistics
from pathlib import Path
from unittest.mock import patch

from benchmarks.measure import header, row
from benchmarks.published_runs import CARDS, H100, RUNS, Run
from shardplan import Spec, compile_spec
from shardplan.compiler.devices import GPUS
from shardplan.schemas.mesh import Parallel

_NODE_SIZE = 8
# Only the speed is compared, so no run is refused for its memory.
_AMPLE_GIB = 10_000
_CHECKPOINTING = {False: "", "selective": "selective", True: "checkpointed"}


def _spec(run: Run, folder: Path) -> Spec:
    parallel = Parallel(**run.parallel)
    per_node = min(parallel.devices, _NODE_SIZE)
    device = run.card if run.card in GPUS else H100
    sections = {
        "model": {"source": str(folder.resolve()), "init": "random"},
        "cluster": {
            "nodes": parallel.devices // per_node,
            "devices_per_node": per_node,
            "device": device,
            "memory_gib": _AMPLE_GIB,
        },
        "parallel": run.parallel,
        "sharding": {"pipeline_stages": run.stages, "defer_reduction": True} if run.stages else {},
        "precision": run.precision,
        "data": {"path": "unused", "max_length": run.length},
        "train": {
            "batch_size": run.examples * run.micro_batches * parallel.data_ranks,
            "micro_batch_tokens": run.examples * run.length,
            "activation_checkpointing": run.checkpointing,
            "compile": run.compiled,
        },
    }
    adapter = {"adapter": {"scheme": "lora", "rank": 16}} if run.lora else {}
    return Spec.model_validate(sections | adapter)


def forecast(run: Run, folder: Path) -> float:
    """Tokens a second for each GPU."""
    with patch.dict(GPUS, {H100: CARDS.get(run.card, GPUS[H100])}):
        plan = compile_spec(_spec(run, folder), folder).unwrap()
    return plan.training.step_tokens / plan.speed.step_seconds / plan.cluster.devices


def _settings(run: Run) -> str:
    words = (
        f"{len(run.stages)} stages" if run.stages else "",
        "LoRA" if run.lora else "",
        _CHECKPOINTING[run.checkpointing],
        "compiled" if run.compiled else "",
        run.precision,
    )
    return ", ".join(filter(None, words))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    models = ", ".join(dict.fromkeys(run.model for run in RUNS))
    parser.add_argument("folders", nargs="+", type=Path, help=f"each has a config.json. Names end in one of: {models}")
    folders = parser.parse_args().folders
    found = [(run, folder) for run in RUNS for folder in folders if folder.resolve().name.endswith(run.model)]
    if not found:
        parser.error(f"no folder's name ends in one of: {models}")
    header("Publisher", "Model", "GPU", "Mesh", "Micro-batches", "Settings", "Published", "Forecast", "Ratio")
    held_out = []
    for run, folder in found:
        predicted = forecast(run, folder)
        ratio = predicted / run.tokens_per_second
        row(
            run.publisher,
            run.model,
            run.card,
            ", ".join(f"{axis} {degree}" for axis, degree in run.parallel.items()) or "one GPU",
            f"{run.micro_batches} of {run.examples} x {run.length:,}",
            _settings(run),
            f"{run.tokens_per_second:,}",
            f"{predicted:,.0f}",
            f"{ratio:.2f}, sets {run.sets}" if run.sets else f"{ratio:.2f}",
        )
        if not run.sets:
            held_out.append(ratio)
    if held_out:
        error = math.exp(statistics.median(abs(math.log(ratio)) for ratio in held_out)) - 1
        span = f"{min(held_out):.2f} to {max(held_out):.2f}"
        print(f"\n{len(held_out)} runs that set no constant: ratios from {span}, median error {error:.0%}")


if __name__ == "__main__":
    main()
