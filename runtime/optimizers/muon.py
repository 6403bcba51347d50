"""Muon, with the arithmetic of `torch.optim.Muon`, for shards of matrices and for stacks of experts."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch

from shardplan.runtime.optimizers.expansion import Expansion
from shardplan.runtime.optimizers.shard import Rates, TrainedShard, pieces
from shardplan.runtime.optimizers.whole_matrices import on_whole_matrices
from shardplan.runtime.parallel.ranks import Ranks
from shardplan.schemas.optimizers import Muon
from shardplan.schemas.plan.muon import MatrixStack

# The polynomial x (A + B x^2 + C x^4), which each iteration applies to the singular values.
_A, _B, _C = 3.4445, -4.7750, 2.0315
_SMALLEST_NORM = 1e-7
# The root mean square of a usual AdamW update. With updates of that size, Muon takes AdamW's learning rates.
_ADAMW_RMS = 0.2


def rounded_to_bf16(values: torch.Tensor) -> torch.Tensor:
    """To bf16. Most CPUs multiply bf16 several times slower than fp32, so there the values stay in fp32 tensors."""
    return values.bfloat16().float() if values.device.type == "cpu" else values


def orthogonalize(matrices: torch.Tensor, iterations: int) -> torch.Tensor:
    """Newton-Schulz iterations in bf16, which bring each matrix's singular values near 1. It changes its input."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    wide = matrices.mT if is_tall else matrices
    wide = rounded_to_bf16(
        wide.div_(torch.linalg.vector_norm(wide, dim=(1, 2), keepdim=True).clamp(min=_SMALLEST_NORM))
    )
    for _ in range(iterations):
        gram = rounded_to_bf16(wide @ wide.mT)
        gram = rounded_to_bf16(torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C))
        wide = rounded_to_bf16(torch.baddbmm(wide, gram, wide, beta=_A))
    return (wide.mT if is_tall else wide).bfloat16()


class _Matrices(NamedTuple):
    """This rank's parts of consecutive matrices of one parameter, each as (matrices, rows, columns)."""

    weight: torch.Tensor
    gradient: torch.Tensor
    momentum: torch.Tensor

    @classmethod
    def of(cls, shard: TrainedShard) -> "_Matrices":
        *experts, rows, columns = map(len, shard.box)
        tensors = shard.weight, shard.gradient, shard.state["momentum_buffer"]
        return cls(*(tensor.view(math.prod(experts), rows, columns) for tensor in tensors))


def _batches(parameters: Sequence[_Matrices], size: int) -> list[list[_Matrices]]:
    """Batches of `size` matrices. A parameter's experts may go to several."""
    batches: list[list[_Matrices]] = []
    room = 0
    for rest in parameters:
        while len(rest.weight):
            if not room:
                batches.append([])
                room = size
            taken = min(room, len(rest.weight))
            batches[-1].append(_Matrices(*(tensor[:taken] for tensor in rest)))
            rest, room = _Matrices(*(tensor[taken:] for tensor in rest)), room - taken
    return batches


def _directions(batch: Sequence[_Matrices], rule: Muon, expansion: Expansion) -> torch.Tensor:
    """Updates the momentum, and returns what is to be orthogonalised."""
    counts, like = [len(each.weight) for each in batch], batch[0].weight
    directions = like.new_empty((sum(counts), *like.shape[1:]), dtype=torch.bfloat16)
    for each, own in zip(batch, directions.split(counts), strict=True):
        for stored, gradient, direction in pieces(each.momentum, each.gradient, own):
            with expansion.in_fp32(stored) as (momentum,):
                gradient = gradient.float()
                momentum.lerp_(gradient, 1 - rule.momentum)
                direction.copy_(gradient.lerp(momentum, rule.momentum) if rule.nesterov else momentum)
    return directions


def _apply(batch: Sequence[_Matrices], updates: torch.Tensor, scale: float, rates: Rates, expansion: Expansion) -> None:
    for each, own in zip(batch, updates.split([len(each.weight) for each in batch]), strict=True):
        for stored, update in pieces(each.weight, own.to(each.weight.device).contiguous()):
            with expansion.in_fp32(stored) as (weight,):
                rates.decay(weight)
                weight.add_(update, alpha=-rates.lr * scale)


def _scale(rule: Muon, stack: MatrixStack, is_transposed: bool) -> float:
    """Multiplies the rate of the update, and not that of the weight decay."""
    if rule.scaling == "adamw":
        return _ADAMW_RMS * math.sqrt(max(stack.rows, stack.columns))
    return math.sqrt(stack.columns / stack.rows if is_transposed else stack.rows / stack.columns)


def muon_update(
    shards: Sequence[TrainedShard], rule: Muon, is_transposed: bool, rates: Rates, expansion: Expansion, ranks: Ranks
) -> None:
    """A collective."""
    # With the same shape and splits, ranks that share a stack agree on its batches.
    alike: dict[tuple[object, ...], list[TrainedShard]] = defaultdict(list)
    for shard in shards:
        alike[shard.planned.shape, shard.planned.splits].append(shard)
    for same in alike.values():
        stack = MatrixStack.of(same[0].planned, ranks.mesh)
        orthogonalized = on_whole_matrices(partial(orthogonalize, iterations=rule.ns_steps), stack, ranks)
        scale = _scale(rule, stack, is_transposed)
        for batch in _batches(list(map(_Matrices.of, same)), stack.at_once(ranks.mesh)):
            updates = orthogonalized(_directions(batch, rule, expansion).to(ranks.device))
            _apply(batch, updates, scale, rates, expansion)
            del updates  # before the next batch needs the memory
