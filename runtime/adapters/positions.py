"""The vector that tells tied weights which block they are in."""

from collections.abc import Callable, Mapping

import torch
from torch import nn
from torch.nn.functional import gelu, linear

from shardplan.runtime.adapters.scheme import linear_on_meta, on_meta, own_part
from shardplan.schemas.spec.adapters import PositionStrategy


class Position(nn.Module):
    def __init__(self, width: int, strategy: PositionStrategy) -> None:
        super().__init__()
        self.weight, self.strategy = on_meta(width), strategy
        if strategy == "mlpconcat":
            self.first, self.second = linear_on_meta(width, width), linear_on_meta(width, width)

    def forward(self) -> torch.Tensor:
        return _vector(self.strategy, own_part(self.weight), lambda part: getattr(self, part).weight)


def _vector(strategy: PositionStrategy, row: torch.Tensor, matrix: Callable[[str], torch.Tensor]) -> torch.Tensor:
    return linear(gelu(linear(row, matrix("first"))), matrix("second")) if strategy == "mlpconcat" else row


def stored_position(module: str, strategy: PositionStrategy, weights: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """What the `Position` of that name returns."""
    return _vector(strategy, weights[f"{module}.weight"], lambda part: weights[f"{module}.{part}.weight"])
