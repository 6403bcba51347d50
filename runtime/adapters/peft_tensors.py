"""Converts an adapter's weights to the tensors of a peft folder, and back."""

from typing import assert_never

import torch
from torch.nn.functional import pad

from shardplan.runtime.adapters.lora_layers import block_diagonal, diagonal_blocks
from shardplan.runtime.adapters.scheme import Tensors, Weights
from shardplan.schemas.peft_layout import (
    BlockDiagonal,
    Conversion,
    ExpertsA,
    ExpertsB,
    Ia3Vector,
    Unchanged,
    peft_tensors,
)
from shardplan.schemas.plan.adapters import ResolvedAdapter, Scaled


def ia3_for_every_row(vector: torch.Tensor, layer: Scaled) -> torch.Tensor:
    """IA3's vector, with ones for the query rows of a fused layer."""
    if not layer.skipped:
        return vector
    return pad(vector.view(-1, layer.width), (layer.skipped, 0), value=1).flatten()


def _ia3_without_queries(vector: torch.Tensor, layer: Scaled) -> torch.Tensor | None:
    if vector.numel() != layer.repeats * (layer.skipped + layer.width):
        return None
    queries, scaled = vector.view(layer.repeats, -1).split([layer.skipped, layer.width], dim=1)
    return scaled.flatten() if (queries == 1).all() else None


def _converted(weight: torch.Tensor, conversion: Conversion) -> torch.Tensor:
    match conversion:
        case Unchanged():
            return weight
        case BlockDiagonal(widths):
            return block_diagonal(weight, widths)
        case ExpertsA():
            return weight.flatten(0, 1)
        case ExpertsB():
            return weight.permute(1, 2, 0).flatten(1)
        case Ia3Vector(layer):
            return ia3_for_every_row(weight, layer).unsqueeze(0 if layer.side == "inputs" else 1)
        case _:
            assert_never(conversion)


def _restored(stored: torch.Tensor, conversion: Conversion) -> torch.Tensor | None:
    """Undoes `_converted`. None if no weight converts to this tensor."""
    match conversion:
        case Unchanged():
            return stored
        case BlockDiagonal(widths):
            return diagonal_blocks(stored, widths)
        case ExpertsA(rank):
            return None if len(stored) % rank else stored.unflatten(0, (-1, rank))
        case ExpertsB(rank):
            return None if stored.shape[-1] % rank else stored.unflatten(1, (rank, -1)).permute(2, 0, 1).contiguous()
        case Ia3Vector(layer):
            return _ia3_without_queries(stored, layer)
        case _:
            assert_never(conversion)


def to_peft_tensors(adapter: ResolvedAdapter, weights: Weights) -> Tensors:
    return {each.key: _converted(weights[each.name], each.conversion) for each in peft_tensors(adapter)}


def from_peft_tensors(adapter: ResolvedAdapter, stored: Weights) -> Tensors:
    """The adapter's weights that can be recovered from `stored`. A tied weight appears under each of its names."""
    found: Tensors = {}
    for each in peft_tensors(adapter):
        if each.key in stored and (weight := _restored(stored[each.key], each.conversion)) is not None:
            found[each.name] = weight
    return found
