"""The plan's fused optimizer. It updates each rank's local shards as plain tensors, so it works on any mesh."""

from collections.abc import Iterator, Mapping
from typing import Any, assert_never

import torch
from torch import nn

from shardplan.runtime.compat.torch import like, local
from shardplan.runtime.tensors import TORCH_DTYPES
from shardplan.schemas.optimizers import AdamW, Optimizer, Sgd, StateTensor, state_tensors
from shardplan.schemas.plan import Plan


def _fused(groups: list[dict[str, Any]], settings: Optimizer, lr: float) -> torch.optim.Optimizer:
    match settings:
        case AdamW():
            return torch.optim.AdamW(groups, lr, settings.betas, settings.eps, fused=True)
        case Sgd():
            return torch.optim.SGD(groups, lr, settings.momentum, fused=True)
        case _:
            assert_never(settings)


def _zeros(tensor: StateTensor, shard: torch.Tensor) -> torch.Tensor:
    return shard.new_zeros(() if tensor.is_scalar else shard.shape, dtype=TORCH_DTYPES[tensor.dtype])


class ShardOptimizer:
    def __init__(self, parameters: Mapping[str, nn.Parameter], plan: Plan) -> None:
        self._parameters = parameters
        self._shards = {name: local(parameter).detach() for name, parameter in parameters.items()}
        self._state_tensors = state_tensors(plan.training.optimizer, plan.dtypes.storage)
        groups = [
            {"params": [self._shards[name] for name in group.parameters], "weight_decay": group.weight_decay}
            for group in plan.parameter_groups
        ]
        self.inner = _fused(groups, plan.training.optimizer, plan.training.learning_rate)
        """For a learning-rate scheduler."""
        # torch would create the state in the first step, which is too late for a checkpoint to load into it.
        for shard in self._shards.values():
            self.inner.state[shard] = {tensor.name: _zeros(tensor, shard) for tensor in self._state_tensors}

    def set_learning_rate(self, rate: float) -> None:
        for group in self.inner.param_groups:
            group["lr"] = rate

    def step(self) -> None:
        for name, parameter in self._parameters.items():
            shard = self._shards[name]
            shard.data = local(parameter)  # FSDP moves a shard when it first pads or pins it
            shard.grad = None if parameter.grad is None else local(parameter.grad).contiguous()
        self.inner.step()

    def zero_grad(self) -> None:
        for name, parameter in self._parameters.items():
            parameter.grad = self._shards[name].grad = None

    def named_state(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The live state tensors, sharded as their parameters are."""
        for name, shard in self._shards.items():
            for tensor in self._state_tensors:
                value = self.inner.state[shard][tensor.name]
                yield f"{tensor.name}/{name}", value if tensor.is_scalar else like(self._parameters[name], value)
