"""Compiles and verifies every causal-LM type of the installed transformers, and writes docs/architectures.md.

torchrun --standalone --nproc-per-node 2 -m tools.architectures [--output FILE] [TYPE ...]
"""

import argparse
import gc
import math
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.distributed as dist
import transformers
from returns.result import Failure, Result
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from shardplan import Plan, ShardplanError, Spec, compile_plan
from shardplan.models.locks import load_lock
from shardplan.runtime.quiet import quietly
from shardplan.schemas.diagnostic import Diagnostics
from shardplan.verification.case import prepare_case
from shardplan.verification.compare import compare_case

LAYOUTS = {
    "shard 2": {"parallel": {"shard": 2}},
    "shard 2, LoRA": {"parallel": {"shard": 2}, "adapter": {"scheme": "lora", "rank": 4}},
    "tensor 2": {"parallel": {"tensor": 2}},
    "expert 2": {"parallel": {"shard": 2, "expert": 2}},
    "context 2": {"parallel": {"context": 2}},
    "pipeline 2": {"parallel": {"pipeline": 2}},
}
# The layout does not apply to the model at all.
NOT_APPLICABLE = ("no-tensor-plan", "expert-on-dense")

INTRODUCTION = """# Architectures

Every causal-LM type of transformers {version}, from its default config, on two CPU ranks with torch {torch}.
`python -m torch.distributed.run --standalone --nproc-per-node 2 -m tools.architectures` writes this page.

{counts}

"ok" means that `shardplan verify` passes. "refused" means that `check` gives an error, and "-" that the model has no
tensor plan or no experts. Batching is what the [probe](models.md#the-probe) chose for the default config; a published
config with other layer types can get another. BERT-like types are taken with `is_decoder`.

| Type | Batching | {columns} | Why not |
|---|---|{rule}---|
"""


@dataclass
class Row:
    name: str
    batching: str = "-"
    results: dict[str, str] = field(default_factory=dict)
    reasons: dict[str, None] = field(default_factory=dict)


def one_line(text: object) -> str:
    return " ".join(str(text).split()).replace("|", "/")[:240]


def write_default_config(name: str, folder: Path) -> bool:
    try:
        with quietly(), torch.device("meta"):
            config = AutoConfig.for_model(name)
            if getattr(config, "is_decoder", None) is False:
                config.is_decoder = True
            (folder / "config.json").write_text(config.to_json_string(use_diff=False))
            AutoModelForCausalLM.from_config(config)
    except Exception:
        return False
    return True


def spec_with(settings: dict[str, object]) -> Spec:
    return Spec.model_validate(
        {"model": {"source": "."}, "cluster": {"devices_per_node": 2, "device": "cpu"}} | settings
    )


def compiled_for(spec: Spec, folder: Path) -> Result[Plan, Diagnostics]:
    """Without tracing the activations, which takes long and decides nothing here."""
    try:
        return compile_plan(spec, load_lock(spec.model, folder, traces=False))
    except ShardplanError as error:
        return Failure(error.diagnostics)


def fill_graph_cache(name: str) -> None:
    """Inspecting needs no other rank, so the ranks share it out. Failures show later."""
    with TemporaryDirectory() as own, suppress(Exception):
        folder = Path(own)
        # A pipeline's miniature is deeper.
        for layout in ("shard 2", "pipeline 2") if write_default_config(name, folder) else ():
            spec = spec_with(LAYOUTS[layout])
            prepare_case(spec, compiled_for(spec, folder).unwrap(), folder, spec.degrees, spec.cluster, folder / layout)


def try_layout(row: Row, settings: dict[str, object], folder: Path) -> str:
    spec = spec_with(settings)
    compiled = compiled_for(spec, folder)
    if isinstance(compiled, Failure):
        first = compiled.failure()[0]
        if first.code in NOT_APPLICABLE:
            return "-"
        row.reasons[one_line(first.message)] = None
        return "refused"
    plan = compiled.unwrap()
    row.batching = plan.forward.batching
    try:
        with TemporaryDirectory() as case:
            found = compare_case(prepare_case(spec, plan, folder, spec.degrees, spec.cluster, Path(case)), Path(case))
    except Exception as error:
        row.reasons[one_line(error)] = None
        return "does not run"
    failed = [each for each in found or () if not each.ok]
    if not failed:
        return "ok"
    first = min(failed, key=lambda each: (each.from_step or math.inf, -each.error))
    if first.from_step != 1:
        row.reasons["the first step's gradients match; the miniature then amplifies rounding past the tolerance"] = None
        return "drifts"
    row.reasons[f"the {first.quantity} of {first.name} differs by {first.error:.0e}"] = None
    return "differs"


def page(rows: list[Row], unbuildable: list[str]) -> str:
    compiled = sum(row.results["shard 2"] != "refused" for row in rows)
    passes = ", ".join(f"{sum(row.results[each] == 'ok' for row in rows)} at {each}" for each in LAYOUTS)
    introduction = INTRODUCTION.format(
        version=transformers.__version__,
        torch=torch.__version__.partition("+")[0],
        counts=f"Of {len(rows)} types that build, {compiled} compile. Verified: {passes}.",
        columns=" | ".join(LAYOUTS),
        rule="---|" * len(LAYOUTS),
    )
    lines = (
        f"| {' | '.join((row.name, row.batching, *row.results.values(), '; '.join(row.reasons)))} |\n" for row in rows
    )
    closing = f"\ntransformers itself cannot build these from their default config: {', '.join(unbuildable)}.\n"
    return introduction + "".join(lines) + closing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--output", type=Path, default=Path("docs/architectures.md"))
    arguments = parser.parse_args()
    gc.set_threshold(200_000)
    dist.init_process_group("gloo")
    for name in arguments.types[dist.get_rank() :: dist.get_world_size()]:
        fill_graph_cache(name)
    rows, unbuildable = [], []
    for name in arguments.types:
        with TemporaryDirectory() as folder:
            if not write_default_config(name, Path(folder)):
                unbuildable.append(name)
                continue
            row = Row(name)
            row.results = {layout: try_layout(row, settings, Path(folder)) for layout, settings in LAYOUTS.items()}
        rows.append(row)
        if dist.get_rank() == 0:
            print(name, row.batching, *row.results.values(), *row.reasons, sep=" | ", file=sys.stderr)
    if dist.get_rank() == 0:
        arguments.output.write_text(page(rows, unbuildable))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
