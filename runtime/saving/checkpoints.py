"""Sharded checkpoints of what training changes. They load on any layout."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from shardplan.files.checkpoint_folders import (
    Checkpoint,
    bad_checkpoint,
    complete_checkpoints,
    none_is_sound,
    open_checkpoint,
    set_aside,
    step_folders,
)
from shardplan.files.durable import writing
from shardplan.runtime.optimizers.saved_scales import Requantization, holds_scales
from shardplan.runtime.parallel.control import on_first_rank, say
from shardplan.runtime.saving.checkpoint_reader import CheckpointReader
from shardplan.runtime.saving.checkpoint_writer import checkpoint_writer, live_state
from shardplan.runtime.sharded import ShardedModel
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.runs import BaseWeights, Progress


def _require_job(checkpoint: Checkpoint, job_id: str) -> None:
    if checkpoint.record.job_id != job_id:
        message = f"{checkpoint.folder} was saved by a job with another model, data or training settings"
        raise ShardplanError(codes.OUTPUT_IN_USE.at("output", message, "choose another folder"))


def require_base_weights(checkpoint: Checkpoint, current: BaseWeights | None) -> None:
    saved = checkpoint.record.base_weights
    if current and saved is None:
        say(f"{checkpoint.folder} is from shardplan 0.1.0, which kept no digest of the base weights to compare")
    elif current and saved and saved.digest != current.digest:
        message = f"the model's weight files have changed since {checkpoint.folder} was trained on them"
        hint = "put the earlier weights back, or choose another output folder"
        raise ShardplanError(codes.OUTPUT_IN_USE.at("model.source", message, hint))


def save_checkpoint(sharded: ShardedModel[Any], folder: Path | str, step: int, examples: int = 0) -> None:
    """A collective. Writes `folder/step-N`. Older checkpoints are removed only once the new one is complete."""
    folder = Path(folder)
    for latest in on_first_rank(lambda: complete_checkpoints(folder)[:1]):
        _require_job(latest, sharded.plan.job_id)
        if latest.step > step:  # it would be loaded in place of this one
            message = f"{latest.folder} is later than step {step}"
            raise ShardplanError(codes.OUTPUT_IN_USE.at("output", message, "load it first, or choose another folder"))
    with checkpoint_writer(sharded, folder) as writer:
        writer.write(Progress(step=step, examples=examples))
        writer.publish()


def _set_aside(damaged: dict[Path, str]) -> None:
    for folder, problem in damaged.items():
        with writing(folder):
            say(f"{problem}; that checkpoint is passed over, and kept as {set_aside(folder).name}")


def latest_sound(folder: Path, job_id: str) -> CheckpointReader | None:
    """A collective. It sets later, damaged checkpoints aside, and raises if all are damaged."""
    damaged: dict[Path, str] = {}
    for each in on_first_rank(partial(step_folders, folder)):
        checkpoint = on_first_rank(partial(open_checkpoint, each))
        if isinstance(checkpoint, str):
            damaged[each] = checkpoint
            continue
        _require_job(checkpoint, job_id)
        reader = CheckpointReader(checkpoint)
        if problem := reader.damage_on_any_rank():
            damaged[each] = problem
            continue
        on_first_rank(partial(_set_aside, damaged))
        return reader
    if damaged:
        raise none_is_sound(folder, next(iter(damaged.values())))
    return None


@torch.no_grad()
def restore(sharded: ShardedModel[Any], reader: CheckpointReader) -> None:
    """A collective."""
    require_base_weights(reader.checkpoint, sharded.base_weights)
    state = {name: tensor.detach() for name, tensor in live_state(sharded).items()}
    saved_keys = reader.index.state_dict_metadata.keys()
    requantization = Requantization(sharded.optimizer.shards, saved_keys)
    reader.load_into(
        {key: each for key, each in state.items() if key not in requantization.absent} | requantization.needed
    )
    requantization.finish()
    in_other_stages = {each.name for each in sharded.plan.layout.parameters if each.trainable}
    in_other_stages -= sharded.parameters.keys()
    others = (key for key in saved_keys - state.keys() if key.partition("/")[2] not in in_other_stages)
    if unused := sorted(key for key in others if not holds_scales(key)):
        message = f"{reader.checkpoint.folder} holds {unused[0]}, which this model does not train"
        raise bad_checkpoint(message, "check that it is this job's")


def load_checkpoint(sharded: ShardedModel[Any], folder: Path | str) -> Progress:
    """A collective. Restores the latest sound checkpoint in `folder`. If there are none at all, it returns step 0."""
    reader = latest_sound(Path(folder), sharded.plan.job_id)
    if reader is None:
        return Progress()
    restore(sharded, reader)
    return reader.checkpoint.record.progress
