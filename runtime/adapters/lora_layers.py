"""What peft's LoRA layer lacks: a pair for each part of a fused layer, one mask for a shared A, and positions."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial
from torch.nn.functional import linear

from shardplan.runtime.adapters.positions import Position
from shardplan.runtime.adapters.scheme import linear_on_meta, own_part
from shardplan.schemas.spec.adapters import PositionStrategy


class SplitB(nn.Linear):
    """The B of each part, in the rows that the part has in the layer. Each reads its own slice of A's output."""

    def __init__(self, rank: int, outputs: int, widths: Sequence[int]) -> None:
        super().__init__(rank, outputs, bias=False, device="meta")
        self.widths = list(widths)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        hidden = input.to_local(grad_placements=[Partial()]) if isinstance(input, DTensor) else input
        return linear(hidden, block_diagonal(own_part(self.weight), self.widths))


def _part_masks(rows: int, widths: Sequence[int], device: torch.device) -> torch.Tensor:
    """(rows, parts, 1): whether each row belongs to each part."""
    ones = [torch.ones(width, 1, device=device) for width in widths]
    pattern: torch.Tensor = torch.block_diag(*ones)
    return pattern.repeat(rows // sum(widths), 1)[..., None].bool()


def block_diagonal(b: torch.Tensor, widths: Sequence[int]) -> torch.Tensor:
    """From (rows, rank) to the one matrix of (rows, parts x rank) that does the same."""
    return (b[:, None] * _part_masks(len(b), widths, b.device)).flatten(1)


def diagonal_blocks(wide: torch.Tensor, widths: Sequence[int]) -> torch.Tensor | None:
    """Undoes `block_diagonal`. None if the matrix is not of that form."""
    if wide.ndim != 2 or wide.shape[0] % sum(widths) or wide.shape[1] % len(widths):
        return None
    b = (wide.unflatten(1, (len(widths), -1)) * _part_masks(len(wide), widths, wide.device)).sum(dim=1)
    return b if torch.equal(block_diagonal(b, widths), wide) else None


class SharedDropout(nn.Dropout):
    """Gives the same result to each of the layers that call it on one input."""

    def __init__(self, rate: float, users: int) -> None:
        super().__init__(rate)
        self._users = users
        self._waiting: list[tuple[torch.Tensor, torch.Tensor]] = []

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not self._waiting or self._waiting[-1][0] is not input:
            self._waiting = [(input, super().forward(input))] * self._users
        return self._waiting.pop()[1]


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
        # The columns of A that meet the position, kept apart so that tensor parallelism can cut the others.
        columns = position.columns = linear_on_meta(rank, a.out_features)
        a.register_forward_hook(lambda _, __, output: output + columns(position()))
