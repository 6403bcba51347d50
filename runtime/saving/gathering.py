"""Gathers a sharded parameter into one rank's host memory, in pieces that need little device memory."""

import math

import torch
import torch.distributed as dist

from shardplan.runtime.compat.torch import local
from shardplan.runtime.parallel.ranks import Ranks
from shardplan.runtime.tensors import TORCH_DTYPES, slices
from shardplan.schemas.mesh import copy_axes
from shardplan.schemas.plan.layout import GATHER_PIECE_BYTES, PlannedParameter


def gather_on(
    rank: int, parameter: torch.Tensor | None, planned: PlannedParameter, ranks: Ranks
) -> torch.Tensor | None:
    """A collective. For a few rows at a time, each rank writes its elements into zeros, and the results are summed.

    In a pipeline, the ranks of one stage pass the parameter, and all others None.
    """
    shard = None if parameter is None else local(parameter.detach())
    receives = ranks.rank == rank
    if shard is not None and not planned.splits and ranks.mesh.pipeline == 1:
        return shard.cpu() if receives else None
    shape, dtype = planned.shape or (1,), TORCH_DTYPES[planned.dtype]
    box = planned.box(ranks.mesh, ranks.coordinates) or (range(1),)
    own_rows, *inner = box
    # Of the ranks that have the same shard, only the first contributes it.
    is_first_copy = all(ranks.coordinates[axis] == 0 for axis in copy_axes(*(each.axis for each in planned.splits)))
    contributed = torch.atleast_1d(shard) if shard is not None and is_first_copy and all(box) else None

    gathered = torch.empty(shape, dtype=dtype) if receives else None
    piece_rows = max(GATHER_PIECE_BYTES // (math.prod(shape[1:]) * dtype.itemsize), 1)
    for start in range(0, shape[0], piece_rows):
        stop = min(start + piece_rows, shape[0])
        piece = torch.zeros((stop - start, *shape[1:]), dtype=dtype, device=ranks.device)
        low, high = max(start, own_rows.start), min(stop, own_rows.stop)
        if contributed is not None and low < high:
            in_piece = slices((range(low - start, high - start), *inner))
            piece[in_piece] = contributed[low - own_rows.start : high - own_rows.start]
        dist.reduce(piece.view(torch.uint8), dst=rank)  # as bytes, since a sum of floats would turn -0 into 0
        if gathered is not None:
            gathered[start:stop] = piece
    return None if gathered is None else gathered.view(planned.shape)
