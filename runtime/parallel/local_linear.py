"""A tensor-parallel linear layer on plain tensors, for compiled blocks.

transformers' styles make the activations distributed tensors, which do not compile for a varying number of tokens.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.functional import pad

from shardplan.runtime.compat.torch import parameter_table, summed_over
from shardplan.runtime.grouped_experts import moved
from shardplan.runtime.tensors import local_shard
from shardplan.schemas.plan.layout import TensorStyle


@dataclass(frozen=True)
class LocalLinear:
    layer: nn.Module
    style: TensorStyle
    mesh: DeviceMesh
    rank: int
    unsharded: Callable[..., torch.Tensor]
    """The layer's own forward pass."""
    uncompiled: Callable[..., torch.Tensor]
    """transformers' style around it."""

    def _sum(self, values: torch.Tensor) -> torch.Tensor:
        return summed_over(values, self.mesh)

    def _on_own_shard(self, input: torch.Tensor, with_bias: bool) -> torch.Tensor:
        parameters = parameter_table(self.layer)
        sharded = dict(parameters)
        for name, weight in sharded.items():
            is_used = weight is not None and (with_bias or name != "bias")
            parameters[name] = local_shard(weight) if is_used else None
        try:
            return self.unsharded(input)
        finally:
            parameters.update(sharded)

    def _colwise(self, input: torch.Tensor) -> torch.Tensor:
        output = self._on_own_shard(moved(input, torch.clone, self._sum), with_bias=True)
        if self.style == "colwise":
            return output
        width = output.shape[-1]
        in_place = pad(output, (self.rank * width, (self.mesh.size() - 1 - self.rank) * width))
        return moved(in_place, self._sum, torch.clone)

    def _rowwise(self, input: torch.Tensor) -> torch.Tensor:
        if self.style == "rowwise_split_input":
            input = moved(input, torch.clone, self._sum).chunk(self.mesh.size(), dim=-1)[self.rank]
        output = moved(self._on_own_shard(input, with_bias=False), self._sum, torch.clone)
        bias = getattr(self.layer, "bias", None)
        return output if bias is None else output + local_shard(bias)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not torch.compiler.is_compiling():
            return self.uncompiled(input)
        return self._colwise(input) if self.style.startswith("colwise") else self._rowwise(input)
