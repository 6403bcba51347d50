"""Takes in a module that the caller builds, and moves its weights to the meta device."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from shardplan.runtime.parallel.control import on_first_rank
from shardplan.runtime.parallel.ranks import Ranks
from shardplan.runtime.tensors import parameters_by_name, set_tensor, slices
from shardplan.runtime.weights.loading import ReadBase
from shardplan.runtime.weights.pretrained import pretrained_base
from shardplan.runtime.weights.random_init import seeded
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.origins import BaseOrigin
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.layout import Box

ModuleOrFactory = nn.Module | Callable[[], nn.Module]


def _placeholder_factory() -> Callable[[nn.Parameter], nn.Parameter]:
    """Maps parameters to placeholders on the meta device. Each always gets the same one, so that ties survive."""
    placeholders = WeakIdKeyDictionary()

    def placeholder_for(real: nn.Parameter) -> nn.Parameter:
        if real.is_meta:
            return real
        found: nn.Parameter = placeholders.setdefault(real, nn.Parameter(real.to("meta"), real.requires_grad))
        return found

    return placeholder_for


def build_skeleton(factory: Callable[[], nn.Module], seed: int = 0) -> nn.Module:
    """Parameters go to the meta device as they are registered. Buffers and other tensors are built for real."""
    placeholder_for = _placeholder_factory()

    def hook(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return placeholder_for(parameter)

    with seeded(seed), register_module_parameter_registration_hook(hook):
        return factory()


def _take_weights(module: nn.Module) -> dict[str, torch.Tensor]:
    placeholder_for = _placeholder_factory()
    weights = parameters_by_name(module)
    for name, weight in weights.items():
        set_tensor(module, [name], placeholder_for(weight))
    # A weight that was on the meta device is its own placeholder. Detached, it keeps its dtype when that is cast.
    return {name: weight.detach() for name, weight in weights.items()}


def _from_first_rank(tensor: torch.Tensor, ranks: Ranks) -> torch.Tensor:
    if ranks.rank == 0:
        shared = tensor.detach().to(ranks.device).contiguous()
    else:
        shared = torch.empty(tensor.shape, dtype=tensor.dtype, device=ranks.device)
    dist.broadcast(shared.reshape(-1).view(torch.uint8), src=0)  # as bytes, which every backend can carry
    return shared


def _require_values(on_meta: list[str]) -> None:
    """A collective. Raises on every rank if the first rank has any tensor on the meta device."""
    name = on_first_rank(lambda: next(iter(on_meta), None))
    if name is not None:
        message = f"{name} is on the meta device, so it has no values to start from"
        raise ShardplanError(codes.BAD_WEIGHTS.at("", message, "pass a function that builds the module on the CPU"))


def take_module(given: ModuleOrFactory, plan: Plan, plan_folder: Path, ranks: Ranks) -> tuple[nn.Module, ReadBase]:
    """A collective. Unless the plan names weight files, every rank starts from the first rank's values."""
    has_files = plan.model.init == "pretrained"
    if isinstance(given, nn.Module):
        module = given
    elif ranks.rank == 0 and not has_files:
        with seeded(plan.training.seed):
            module = given()
    else:
        module = build_skeleton(given, plan.training.seed)
    weights = _take_weights(module)
    buffers = dict(module.named_buffers(remove_duplicate=False))
    needed = buffers if has_files else {**weights, **buffers}
    _require_values([name for name, tensor in needed.items() if tensor.is_meta])
    for name, buffer in buffers.items():
        set_tensor(module, [name], _from_first_rank(buffer, ranks))
    if has_files:
        return module, pretrained_base(module, plan, plan_folder)  # type: ignore[arg-type]

    def read(origin: BaseOrigin, shape: tuple[int, ...], box: Box) -> torch.Tensor:
        return _from_first_rank(weights[origin.base_name], ranks)[slices(box)]

    return module, read
