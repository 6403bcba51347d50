"""`check --deep`: runs two steps of a plan on fake tensors, and reports the result. Imports torch."""

import traceback
from collections.abc import Mapping
from pathlib import Path

from shardplan.compiler.memory.estimate import room_for_tensors
from shardplan.compiler.wording import gib
from shardplan.models.tracing.fake_tensors import NeedsValuesError
from shardplan.runtime.quiet import quietly
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic, Diagnostics, ShardplanError, in_brief
from shardplan.schemas.graph.families import DiffusionUNet
from shardplan.schemas.plan import Plan
from shardplan.verification.peak_memory import traced_peaks


def _failure(error: Exception) -> Diagnostic:
    cause = error.__cause__ if isinstance(error, NeedsValuesError) else None
    frames = traceback.extract_tb((cause or error).__traceback__)
    frame = next((each for each in reversed(frames) if "modeling_" in each.filename), frames[-1])
    place = f"{frame.name} ({Path(frame.filename).name}:{frame.lineno})"
    if isinstance(error, NeedsValuesError):
        message = f"the deep run stopped in {place}, whose shapes depend on real values"
        return codes.DEEP_UNSUPPORTED.at("model.source", message, "`shardplan verify` runs a small copy for real")
    message = f"a step failed in {place}: {type(error).__name__}: {in_brief(error)}"
    return codes.DEEP_FAILED.at("", message, "a real run is likely to fail there too; `shardplan verify` will show")


def _comparison(plan: Plan, peaks: Mapping[int, int]) -> Diagnostics:
    memory, cluster = plan.memory, plan.cluster
    rank, peak = max(peaks.items(), key=lambda each: each[1])
    message = (
        f"two steps on fake tensors, as rank {rank} of {plan.layout.mesh.devices}, peak at {gib(peak)}; "
        f"the estimate is {gib(memory.peak_bytes)} ({memory.peak_bytes / peak - 1:+.1%})"
    )
    caveats = ["this counts tensors only, without headroom"]
    if others := [f"rank {other} at {gib(size)}" for other, size in peaks.items() if other != rank]:
        caveats.append(f"other stages peak lower: {', '.join(others)}")
    if plan.layout.dispatched_experts:
        caveats.append("experts used balanced routing, and a rank that receives more tokens needs more")
    if offloaded := memory.host.offload_bytes // cluster.devices_per_node:
        caveats.append(f"the trace also counts up to {gib(offloaded)} that is offloaded to the host")
    note = codes.DEEP_PEAK.at("cluster", message, "; ".join(caveats))
    if cluster.memory_bytes is None or peak - offloaded <= room_for_tensors(cluster):
        return (note,)
    message = f"the traced peak of {gib(peak)} leaves too little headroom in {gib(cluster.memory_bytes)}"
    hint = "set train.activation_checkpointing: true, or lower cluster.memory_gib so that the compiler leaves more room"
    return note, codes.DOES_NOT_FIT.at("cluster", message, hint)


def check_deep(plan: Plan, plan_folder: Path = Path()) -> Diagnostics:
    if plan.model.own_module:
        message = f"only its own script can build a {plan.model.architecture}, so no deep run was made"
        return (codes.DEEP_UNSUPPORTED.at("model.source", message, "try a short run of that script"),)
    if isinstance(plan.model.family, DiffusionUNet):
        message, hint = "the deep run is for language models", "`shardplan verify` runs a small copy of the UNet"
        return (codes.DEEP_UNSUPPORTED.at("model.source", message, hint),)
    try:
        with quietly():
            peaks = traced_peaks(plan, plan_folder)
    except ShardplanError as error:
        return error.diagnostics
    except Exception as error:  # a model's own code may raise anything
        return (_failure(error),)
    return _comparison(plan, peaks)
