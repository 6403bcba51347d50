"""Exports one of a run's checkpoints, without the run's devices or data."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import torch.distributed as dist

from shardplan.data.sources import sources_of
from shardplan.files.checkpoint_folders import (
    Checkpoint,
    bad_checkpoint,
    best_of,
    complete_checkpoints,
    open_checkpoint,
    step_folders,
)
from shardplan.files.paths import under
from shardplan.runtime.saving.checkpoint_export import export_saved_weights
from shardplan.runtime.saving.checkpoints import require_base_weights
from shardplan.runtime.saving.saved_weights import SavedWeights
from shardplan.runtime.weights.base_digest import identify_base_weights
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.graph.sources import FolderSource
from shardplan.schemas.plan import Plan
from shardplan.training.data_use import as_used
from shardplan.training.job_record import experts_hint, job_of, token_rows_difference
from shardplan.training.output import Output, in_use
from shardplan.training.token_rows import as_saved


def _chosen_checkpoint(output: Output, step: int | Literal["best"] | None) -> Checkpoint:
    kept = complete_checkpoints(output.checkpoints)
    if step == "best":
        if best := best_of(kept):
            return best
        raise bad_checkpoint(f"no checkpoint in {output.checkpoints} was evaluated", "train with train.keep_best: true")
    folders = step_folders(output.checkpoints)
    if not folders:
        raise bad_checkpoint(f"{output.checkpoints} holds no checkpoint", "run the plan first")
    folder = folders[0] if step is None else output.checkpoints / f"step-{step}"
    found = open_checkpoint(folder) if folder in folders else f"{output.checkpoints} holds no checkpoint of step {step}"
    if isinstance(found, str):
        steps = ", ".join(str(each.step) for each in reversed(kept))
        raise bad_checkpoint(found, f"the kept steps are {steps}" if kept else "no other step is complete")
    return found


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


def export_checkpoint(plan: Plan, plan_folder: Path, folder: Path, step: int | Literal["best"] | None = None) -> int:
    """Exports the checkpoint of `step`, or else the latest, and returns its step. Call it from one process."""
    if plan.output is None:
        message = "the spec has no output, so there is no checkpoint to export"
        raise ShardplanError(codes.NOT_RUNNABLE.at("output", message, "name the plan or the spec that was run"))
    output = Output(under(plan_folder, plan.output))
    _require_no_input(folder, plan, plan_folder, output)
    checkpoint = _chosen_checkpoint(output, step)
    job = output.job()
    if job and plan.data and (hint := experts_hint(job, job_of(plan, plan_folder, output.folder))):
        raise bad_checkpoint(f"{checkpoint.folder} was saved by another job", hint)
    with _as_only_rank():
        saved = SavedWeights(checkpoint, plan.job_id)
        plan = as_saved(plan, saved.names)
        if job and (difference := token_rows_difference(job, plan)):
            message = f"{checkpoint.folder} was saved by another job: {difference}"
            raise bad_checkpoint(message, "name the plan that it was trained with")
        if checkpoint.record.base_weights:
            require_base_weights(checkpoint, identify_base_weights(plan.model, plan_folder))
        used = as_used(plan, job.data_use) if job else plan
        export_saved_weights(saved, used, plan_folder, folder, checkpoint.record.results)
    if folder.resolve() == output.model.resolve():
        output.record_export(checkpoint.step)
    return checkpoint.step
