"""Gives parameters the dtypes of the plan's precision, where FSDP does not."""

from functools import cache
from typing import cast

import torch
from torch import nn

from shardplan.runtime.compat.torch import parameter_table
from shardplan.runtime.tensors import TORCH_DTYPES, parameters_by_name
from shardplan.schemas.names import leaf_of, parent_of
from shardplan.schemas.plan.layout import Layout


def prepare_parameters(model: nn.Module, layout: Layout) -> None:
    """Sets dtypes and trainability on the meta device, before sharding fixes them."""
    live = parameters_by_name(model)
    for planned in layout.parameters:
        parameter = live[planned.name]
        parameter.data = parameter.data.to(TORCH_DTYPES[planned.dtype])
        parameter.requires_grad_(planned.trainable)


def cast_unmanaged_on_use(model: nn.Module, layout: Layout) -> None:
    """Mixed precision for trained weights outside every unit: stored in fp32, read in the compute dtype."""
    aliases = {tie[0]: tie for tie in layout.ties}
    for planned in layout.parameters:
        if planned.unit is None and planned.dtype != planned.compute_dtype:
            for name in aliases.get(planned.name, [planned.name]):
                module = model.get_submodule(parent_of(name))
                plain = cast(type, type(module))
                module.__class__ = _casting_class(plain, leaf_of(name), TORCH_DTYPES[planned.compute_dtype])


@cache
def _casting_class(plain: type, name: str, dtype: torch.dtype) -> type:
    """One class for all such modules, or each block would be compiled apart."""

    def read(module: nn.Module) -> torch.Tensor:
        return cast(torch.Tensor, parameter_table(module)[name]).to(dtype)

    return type(plain.__name__, (plain,), {name: property(read)})
