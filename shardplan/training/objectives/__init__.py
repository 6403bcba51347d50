"""What a run trains on: tokens, or for a diffusion model captioned images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from shardplan.data.examples import ExampleSource
from shardplan.data.token_cache import open_data, tokenize
from shardplan.runtime.sharded import ShardedModel
from shardplan.runtime.tensors import TORCH_DTYPES
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.forward import DenoisingLoss
from shardplan.schemas.runs import PreparedData
from shardplan.training.forward import LossForward
from shardplan.training.objectives.diffusion import DenoisingForward
from shardplan.training.objectives.noising import ImageData, Noiser, list_images, open_images
from shardplan.training.step import Objective


def prepare_data(plan: Plan, plan_folder: Path, folder: Path) -> list[PreparedData]:
    """On the first rank alone."""
    return (list_images if isinstance(plan.forward.loss, DenoisingLoss) else tokenize)(plan, plan_folder, folder)


def open_prepared(
    plan: Plan, plan_folder: Path, prepared: Sequence[PreparedData], folder: Path, device: torch.device
) -> tuple[ExampleSource, ExampleSource | None]:
    """The examples to train on, and those to evaluate on."""
    if isinstance(plan.forward.loss, DenoisingLoss):
        return open_images(plan, prepared, folder, Noiser(plan, plan_folder, device))
    return open_data(plan, prepared, folder)


def objective_for(sharded: ShardedModel[Any], data: ExampleSource) -> Objective:
    if isinstance(data, ImageData):
        filler = data.noiser.noised(None, "", seed=0)
        return DenoisingForward(sharded.module, TORCH_DTYPES[sharded.plan.precision], filler)
    return LossForward(sharded.module, sharded.plan.forward)
