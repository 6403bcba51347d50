"""Computes a function of whole matrices from their shards. Each matrix goes to one rank, and its result comes back."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.distributed as dist

from shardplan.runtime.parallel.ranks import Ranks
from shardplan.schemas.mesh import Axis
from shardplan.schemas.plan.layout import piece_of
from shardplan.schemas.plan.muon import MatrixStack

Function = Callable[[torch.Tensor], torch.Tensor]
"""From (matrices, rows, columns) to the same shape. It may change its input."""


def _exchange(
    sent: Sequence[torch.Tensor], shapes: Sequence[Sequence[int]], axis: Axis, ranks: Ranks
) -> list[torch.Tensor]:
    """Sends a tensor to each rank along the axis, and returns theirs, which have the given shapes."""
    sizes = [math.prod(shape) for shape in shapes]
    leaving = torch.cat([each.flatten() for each in sent])
    arrived = leaving.new_empty(sum(sizes))
    dist.all_to_all_single(arrived, leaving, sizes, [each.numel() for each in sent], ranks.submesh(axis).get_group())
    return [part.view(tuple(shape)) for part, shape in zip(arrived.split(sizes), shapes, strict=True)]


def _over_copies(function: Function, axis: Axis, ranks: Ranks, matrices: torch.Tensor) -> torch.Tensor:
    """All ranks along the axis have the same matrices. Each computes a share, and all get the results."""
    shares = matrices.tensor_split(ranks.mesh.size(axis))
    result = function(shares[ranks.coordinates[axis]])
    return torch.cat(_exchange([result] * len(shares), [share.shape for share in shares], axis, ranks))


def _over_shards(
    function: Function, axis: Axis, dim: int, sizes: list[int], ranks: Ranks, parts: torch.Tensor
) -> torch.Tensor:
    """The ranks along the axis have `sizes` of each matrix's `dim`. Each joins a share of the matrices."""
    shares = parts.tensor_split(len(sizes))
    own = shares[ranks.coordinates[axis]].shape
    shapes = [(*own[:dim], size, *own[dim + 1 :]) for size in sizes]
    result = function(torch.cat(_exchange(shares, shapes, axis, ranks), dim))
    return torch.cat(_exchange(result.split(sizes, dim), [share.shape for share in shares], axis, ranks))


def on_whole_matrices(function: Function, stack: MatrixStack, ranks: Ranks) -> Function:
    """A collective that takes this rank's parts of some matrices of the stack, and returns its parts of the results."""
    spans = [range(stack.rows), range(stack.columns)]
    # Each split wraps the function of the splits before it, so the last one is undone first.
    for split in stack.splits:
        degree = ranks.mesh.size(split.axis)
        by_rank = [piece_of(spans[split.dim], degree, place) for place in range(degree)]
        function = partial(_over_shards, function, split.axis, split.dim + 1, list(map(len, by_rank)), ranks)
        spans[split.dim] = by_rank[ranks.coordinates[split.axis]]
    for axis in stack.copied_along:
        function = partial(_over_copies, function, axis, ranks)
    return function
