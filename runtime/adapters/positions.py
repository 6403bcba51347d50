"""A learned vector for each block, which lets adapters that share their weights differ between blocks."""

from collections.abc import Callable, Mapping

import torch
from torch import nn
from torch.nn.functional import gelu, linear

from shardplan.runtime.tensors import linear_on_meta, local_shard, on_meta
from shardplan.schemas.spec.adapters import PositionStrategy


class Position(nn.Module):
    def __init__(self, width: int, strategy: PositionStrategy) -> None:
        super().__init__()
        self.weight = on_meta(width)
        self.strategy = strategy
        if strategy == "mlpconcat":
            self.first, self.second = linear_on_meta(width, width), linear_on_meta(width, width)

    def forward(self) -> torch.Tensor:
        return _vector(self.strategy, local_shard(self.weight), lambda part: getattr(self, part).weight)


def _vector(strategy: PositionStrategy, row: torch.Tensor, matrix: Callable[[str], torch.Tensor]) -> torch.Tensor:
    return linear(gelu(linear(row, matrix("first"))), matrix("second")) if strategy == "mlpconcat" else row


def stored_position(module: str, strategy: PositionStrategy, weights: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """The output of the `Position` module of that name, computed from saved weights."""
    return _vector(strategy, weights[f"{module}.weight"], lambda part: weights[f"{module}.{part}.weight"])
