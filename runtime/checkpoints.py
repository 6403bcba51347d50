"""Sharded checkpoints of what training changes. They load on any layout."""

import shutil
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from shardplan.runtime.folders import written_whole
from shardplan.runtime.sharded import ShardedModel
from shardplan.runtime.tensors import persistent_buffers

_KEPT = 2
_PREFIX = "step-"


def _state(sharded: ShardedModel) -> dict[str, torch.Tensor]:
    """The live tensors themselves, so that loading fills them in place."""
    state = {f"buffer/{name}": buffer for name, buffer in persistent_buffers(sharded.module).items()}
    state |= {f"weight/{name}": parameter.detach() for name, parameter in sharded.trainable.items()}
    return state | dict(sharded.optimizer.named_state())


def saved_steps(folder: Path) -> list[int]:
    numbers = (each.name.removeprefix(_PREFIX) for each in folder.glob(f"{_PREFIX}*"))
    return sorted(int(number) for number in numbers if number.isdigit())


def save_checkpoint(sharded: ShardedModel, folder: Path, step: int) -> None:
    """A collective. Older checkpoints go only once the new one is whole."""
    with written_whole(folder / f"{_PREFIX}{step}") as partial:
        dcp.save(_state(sharded), checkpoint_id=partial)
    if sharded.ranks.rank == 0:
        for old in saved_steps(folder)[:-_KEPT]:
            shutil.rmtree(folder / f"{_PREFIX}{old}")


def load_checkpoint(sharded: ShardedModel, folder: Path, step: int) -> None:
    dcp.load(_state(sharded), checkpoint_id=folder / f"{_PREFIX}{step}")
