"""Exports one of a run's checkpoints, without the run's devices or data."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch.distributed as dist

from shardplan.data.sources import sources_of
from shardplan.files.paths import under
from shardplan.runtime.saving.checkpoint_export import export_saved_weights
from shardplan.runtime.saving.checkpoints import SavedWeights, kept_checkpoints
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.graph.sources import FolderSource
from shardplan.schemas.plan import Plan
from shardplan.training.data_use import as_used
from shardplan.training.job_record import token_rows_difference
from shardplan.training.output import Output, in_use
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


def _require_no_input(folder: Path, plan: Plan, plan_folder: Path, output: Output) -> None:
    """An export replaces an earlier one whole, and that may be what this job starts from."""
    sources = (plan.model.source, plan.tokenizer and plan.tokenizer.source)
    paths = [each.path for each in sources if isinstance(each, FolderSource)]
    paths += [each.init_from for each in plan.adapters if each.init_from]
    inputs = [output.checkpoints, *(under(plan_folder, path) for path in paths)]
    inputs += [Path(each.location) for each in sources_of(plan.data, plan_folder)] if plan.data else []
    for each in inputs:
        if each.resolve().is_relative_to(folder.resolve()):
            raise in_use(f"the export would replace {each}, which this job reads", "name a new or empty folder")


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
    _require_no_input(folder, plan, plan_folder, output)
    step, checkpoint = _chosen_checkpoint(output, step)
    saved = SavedWeights(checkpoint, plan.job_id)
    plan = as_saved(plan, saved.names)
    if (job := output.job()) and (difference := token_rows_difference(job, plan)):
        message = f"{checkpoint} was saved by another job: {difference}"
        raise ShardplanError(codes.BAD_CHECKPOINT.at("output", message, "name the plan that it was trained with"))
    with _as_only_rank():
        export_saved_weights(saved, as_used(plan, job.data_use) if job else plan, plan_folder, folder)
    if folder.resolve() == output.model.resolve():
        output.record_export(step)
    return step
