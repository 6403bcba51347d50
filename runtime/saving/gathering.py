"""Gathers a sharded parameter into one rank's host memory, in pieces that need little device memory."""

import math

import torch
import torch.distributed as dist

from shardplan.runtime.compat.torch import local
from shardplan.runtime.parallel.ranks import Ranks
from shardplan.runtime.tensors import slices
from shardplan.schemas.mesh import view_of
from shardplan.schemas.plan.layout import GATHER_PIECE_BYTES, PlannedParameter


def gather_on(rank: int, parameter: torch.Tensor, planned: PlannedParameter, ranks: Ranks) -> torch.Tensor | None:
    """A collective. For a few rows at a time, each rank writes its elements into zeros, and the results are summed."""
    shard = local(parameter.detach())
    receives = ranks.rank == rank
    if not planned.splits:
        return shard.cpu() if receives else None
    box = planned.box(ranks.mesh, ranks.coordinates)
    own_rows, *inner = box
    split_axes = {split.axis for split in planned.splits}
    # Of the ranks that have the same shard, only the first contributes it.
    is_first_copy = all(ranks.coordinates[axis] == 0 for axis in view_of(*split_axes) if axis not in split_axes)
    contributes = is_first_copy and all(box)

    gathered = torch.empty(planned.shape, dtype=shard.dtype) if receives else None
    row_bytes = math.prod(planned.shape[1:]) * shard.element_size()
    piece_rows = max(GATHER_PIECE_BYTES // row_bytes, 1)
    for start in range(0, planned.shape[0], piece_rows):
        stop = min(start + piece_rows, planned.shape[0])
        piece = torch.zeros((stop - start, *planned.shape[1:]), dtype=shard.dtype, device=ranks.device)
        low, high = max(start, own_rows.start), min(stop, own_rows.stop)
        if contributes and low < high:
            in_piece = slices((range(low - start, high - start), *inner))
            piece[in_piece] = shard[low - own_rows.start : high - own_rows.start]
        dist.reduce(piece.view(torch.uint8), dst=rank)  # as bytes, since a sum of floats would turn -0 into 0
        if gathered is not None:
            gathered[start:stop] = piece
    return gathered
