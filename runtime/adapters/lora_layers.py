"""Additions to peft's LoRA layer: A and B for each part of a fused layer, shared dropout, and position vectors."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial
from torch.nn.functional import linear

from shardplan.runtime.adapters.positions import Position
from shardplan.runtime.tensors import linear_on_meta, local_shard
from shardplan.schemas.spec.adapters import PositionStrategy


class SplitB(nn.Linear):
    """The B matrices of a fused layer's parts, in the layer's row order. Each reads its own slice of A's output."""

    def __init__(self, rank: int, outputs: int, widths: Sequence[int]) -> None:
        super().__init__(rank, outputs, bias=False, device="meta")
        self.widths = list(widths)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        hidden = input.to_local(grad_placements=[Partial()]) if isinstance(input, DTensor) else input
        return linear(hidden, block_diagonal(local_shard(self.weight), self.widths))


def _part_masks(rows: int, widths: Sequence[int], device: torch.device) -> torch.Tensor:
    """(rows, parts, 1): whether each row belongs to each part."""
    ones = [torch.ones(width, 1, device=device) for width in widths]
    pattern: torch.Tensor = torch.block_diag(*ones)
    return pattern.repeat(rows // sum(widths), 1)[..., None].bool()


def block_diagonal(b: torch.Tensor, widths: Sequence[int]) -> torch.Tensor:
    """Expands B from (rows, rank) to the equivalent block-diagonal matrix of (rows, parts x rank)."""
    return (b[:, None] * _part_masks(len(b), widths, b.device)).flatten(1)


def diagonal_blocks(wide: torch.Tensor, widths: Sequence[int]) -> torch.Tensor | None:
    """Undoes `block_diagonal`. None if the matrix is not of that form."""
    if wide.ndim != 2 or wide.shape[0] % sum(widths) or wide.shape[1] % len(widths):
        return None
    b = (wide.unflatten(1, (len(widths), -1)) * _part_masks(len(wide), widths, wide.device)).sum(dim=1)
    return b if torch.equal(block_diagonal(b, widths), wide) else None


class SharedDropout(nn.Dropout):
    """Dropout that uses one mask for all the layers that call it on the same input."""

    def __init__(self, rate: float, users: int) -> None:
        super().__init__(rate)
        self._users = users
        self._waiting: list[tuple[torch.Tensor, torch.Tensor]] = []
        """The input and its result, once for each layer that has yet to call."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not self._waiting or self._waiting[-1][0] is not input:
            self._waiting = [(input, super().forward(input))] * self._users
        _, dropped = self._waiting.pop()
        return dropped


def drop_output(b: nn.Module, dropout: nn.Module) -> None:
    b.register_forward_hook(lambda _, __, output: dropout(output))


def add_position(layer: nn.Module, a: nn.Linear, b: nn.Linear, rank: int, strategy: PositionStrategy) -> None:
    position = Position({"add": a.in_features, "biasadd": b.out_features}.get(strategy, rank), strategy)
    layer.lora_position = position
    if strategy == "add":
        a.register_forward_pre_hook(lambda _, inputs: (inputs[0] + position(),))
    elif strategy == "biasadd":
        b.register_forward_hook(lambda _, __, output: output + position())
    else:
        # A's columns for the position are a separate matrix, so that tensor parallelism can split the others.
        columns = position.columns = linear_on_meta(rank, a.out_features)
        a.register_forward_hook(lambda _, __, output: output + columns(position()))
