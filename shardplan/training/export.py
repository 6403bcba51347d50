"""Exports one of a run's checkpoints, without the run's devices or data."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch.distributed as dist

from shardplan.files.paths import under
from shardplan.runtime.saving.checkpoint_export import export_saved_weights
from shardplan.runtime.saving.checkpoints import SavedWeights, kept_checkpoints
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.plan import Plan
from shardplan.training.job_record import token_rows_difference
from shardplan.training.output import Output
from shardplan.training.token_rows import as_saved


def _chosen_checkpoint(output: Output, step: int | None) -> tuple[int, Path]:
    kept = kept_checkpoints(output.checkpoints)
    if not kept:
        message = f"{output.checkpoints} holds no complete checkpoint"
        raise ShardplanError(codes.BAD_CHECKPOINT.at("output", message, "run the plan first"))
    step = max(kept) if step is None else step
    if step not in kept:
        message = f"{output.checkpoints} holds no complete checkpoint of step {step}"
        hint = f"the kept steps are {', '.join(map(str, sorted(kept)))}"
        raise ShardplanError(codes.BAD_CHECKPOINT.at("output", message, hint))
    return step, kept[step]


@contextmanager
def _as_only_rank() -> Iterator[None]:
    if dist.is_initialized():
        yield
        return
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def export_checkpoint(plan: Plan, plan_folder: Path, folder: Path, step: int | None = None) -> int:
    """Exports the checkpoint of `step`, or else the latest, and returns its step. Call it from one process."""
    if plan.output is None:
        message = "the spec has no output, so there is no checkpoint to export"
        raise ShardplanError(codes.NOT_RUNNABLE.at("output", message, "name the plan or the spec that was run"))
    output = Output(under(plan_folder, plan.output))
    step, checkpoint = _chosen_checkpoint(output, step)
    saved = SavedWeights(checkpoint, plan.job_id)
    plan = as_saved(plan, saved.names)
    if (job := output.job()) and (difference := token_rows_difference(job, plan)):
        message = f"{checkpoint} was saved by another job: {difference}"
        raise ShardplanError(codes.BAD_CHECKPOINT.at("output", message, "name the plan that it was trained with"))
    with _as_only_rank():
        export_saved_weights(saved, plan, plan_folder, folder)
    if folder.resolve() == output.model.resolve():
        output.record_export(step)
    return step
