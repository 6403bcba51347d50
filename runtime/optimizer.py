"""The plan's fused optimizer. It works on each rank's plain shards, so one kernel serves every mesh."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import assert_never

import torch
from torch import nn

from shardplan.runtime.tensors import like, local
from shardplan.schemas.optimizers import AdamW, Optimizer, Sgd


def _fused(shards: list[torch.Tensor], settings: Optimizer) -> torch.optim.Optimizer:
    by_decay: dict[float, list[torch.Tensor]] = defaultdict(list)
    for shard in shards:
        by_decay[settings.weight_decay if shard.ndim > 1 else 0.0].append(shard)  # norms and biases do not decay
    groups = [{"params": group, "weight_decay": decay} for decay, group in by_decay.items()]
    assert settings.lr is not None  # the compiler fills it in
    match settings:
        case AdamW():
            return torch.optim.AdamW(groups, settings.lr, settings.betas, settings.eps, fused=True)
        case Sgd():
            return torch.optim.SGD(groups, settings.lr, settings.momentum, fused=True)
        case _:
            assert_never(settings)


def _zero_state(shard: torch.Tensor, settings: Optimizer) -> dict[str, torch.Tensor]:
    if isinstance(settings, Sgd):
        return {"momentum_buffer": torch.zeros_like(shard)} if settings.momentum else {}
    return {"step": shard.new_zeros(()), "exp_avg": torch.zeros_like(shard), "exp_avg_sq": torch.zeros_like(shard)}


class ShardOptimizer:
    def __init__(self, parameters: Mapping[str, nn.Parameter], settings: Optimizer) -> None:
        self._parameters = parameters
        self._shards = {name: local(parameter).detach() for name, parameter in parameters.items()}
        self.inner = _fused(list(self._shards.values()), settings)
        """For a learning-rate scheduler."""
        # From the start, so that a checkpoint can load into it.
        self.inner.state.update({shard: _zero_state(shard, settings) for shard in self._shards.values()})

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
        """The live state, distributed as its parameters are."""
        for name, shard in self._shards.items():
            for key, value in self.inner.state[shard].items():
                yield f"{key}/{name}", value if key == "step" else like(self._parameters[name], value)
