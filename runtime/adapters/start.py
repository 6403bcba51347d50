"""Initial values for adapter weights that are loaded from a saved adapter, or computed from other weights."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import nn

from shardplan.files.paths import under
from shardplan.runtime.adapters import scheme_of
from shardplan.runtime.adapters.saved import read_adapter_weights
from shardplan.runtime.adapters.scheme import bad_adapter
from shardplan.runtime.tensors import TORCH_DTYPES
from shardplan.runtime.weights.loading import ReadBase, initial_values
from shardplan.schemas.plan import Plan


def adapter_starts(
    model: nn.Module, plan: Plan, plan_folder: Path, read_base: ReadBase, device: torch.device
) -> dict[str, Callable[[], torch.Tensor]]:
    """A function for each such weight, which returns it unsharded. Called one at a time, they need little memory."""
    planned = {parameter.name: parameter for parameter in plan.layout.parameters}
    planned |= {alias: planned[tie[0]] for tie in plan.layout.ties for alias in tie}

    def read(name: str) -> torch.Tensor:
        parameter = planned[name]
        whole_box = tuple(map(range, parameter.unpacked or parameter.shape))
        values = initial_values(parameter, whole_box, read_base, plan.training.seed)
        return values.to(device, TORCH_DTYPES[plan.dtypes.compute]) if parameter.origin.base_name else values

    starts: dict[str, Callable[[], torch.Tensor]] = {}
    for adapter in plan.adapters:
        starts |= {name: partial(compute, read) for name, compute in scheme_of(adapter).computed(model).items()}
        if adapter.init_from is not None:
            folder = under(plan_folder, adapter.init_from)
            for name, weight in read_adapter_weights(folder, adapter).items():
                if (shape := tuple(weight.shape)) != planned[name].shape:
                    raise bad_adapter(f"{name} has the shape {shape} in {folder} and {planned[name].shape} here")
                starts[name] = weight.detach
    return starts
