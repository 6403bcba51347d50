"""The starting values that adapters bring: those of a saved adapter, and those computed from other weights."""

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
    """Each gives one whole weight. They are called one at a time, so no rank holds the whole model."""
    planned = {parameter.name: parameter for parameter in plan.layout.parameters}
    planned |= {alias: planned[tie[0]] for tie in plan.layout.ties for alias in tie}

    def read(name: str) -> torch.Tensor:
        each = planned[name]
        shape = each.unpacked or each.shape
        values = initial_values(each, tuple(map(range, shape)), read_base, plan.training.seed)
        return values.to(device, TORCH_DTYPES[plan.dtypes.compute]) if each.origin.base_name else values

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
