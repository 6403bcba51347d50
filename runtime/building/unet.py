"""The UNet of a diffusers pipeline: built on the meta device, and read a slice at a time."""

import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from shardplan.files.weight_headers import bad_weights
from shardplan.runtime.quiet import quiet_logger
from shardplan.runtime.weights.files import WeightFiles
from shardplan.runtime.weights.loading import ReadBase
from shardplan.runtime.weights.pretrained import require_shape
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.origins import BaseOrigin
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.layout import Box


def diffusers() -> ModuleType:
    try:
        import diffusers as library
    except ImportError:
        message, hint = "a diffusion model needs diffusers", "pip install diffusers pillow"
        raise ShardplanError(codes.MISSING_EXTRA.at("model.source", message, hint)) from None
    found: ModuleType = library
    return found


@contextmanager
def quiet_diffusers() -> Iterator[None]:
    settings = diffusers().utils.logging
    with quiet_logger("diffusers", logging.ERROR), ExitStack() as undo:
        if settings.is_progress_bar_enabled():
            settings.disable_progress_bar()
            undo.callback(settings.enable_progress_bar)
        yield


def build_unet(config: dict[str, Any]) -> nn.Module:
    with quiet_diffusers():
        unet: nn.Module = diffusers().UNet2DConditionModel.from_config(config)
    return unet


def planned_unet(plan: Plan, plan_folder: Path) -> tuple[nn.Module, ReadBase]:
    diffusers()
    with torch.device("meta"):
        unet = build_unet(json.loads(plan.model.config))
    files = WeightFiles.of(plan.model, plan_folder)
    if missing := sorted(dict(unet.named_parameters()).keys() - files.keys()):
        raise bad_weights(f"the weight files lack {len(missing)} of the UNet's parameters, first {missing[0]}")

    def read(origin: BaseOrigin, shape: tuple[int, ...], box: Box) -> torch.Tensor:
        require_shape(origin.base_name, files.shape(origin.base_name), shape)
        return files.read_weight(origin.base_name, box)

    return unet, read
