"""Brings a whole parameter to the first rank's host, without any device holding much of it."""

import math

import torch
import torch.distributed as dist

from shardplan.runtime.compat.torch import local
from shardplan.runtime.parallel.ranks import Ranks
from shardplan.runtime.tensors import slices
from shardplan.schemas.mesh import view_of
from shardplan.schemas.plan.layout import GATHER_PIECE_BYTES, PlannedParameter


def gather_on_first(parameter: torch.Tensor, planned: PlannedParameter, ranks: Ranks) -> torch.Tensor | None:
    """A collective. A few rows at a time, one copy of each element is summed with the other ranks' zeros."""
    part, is_first = local(parameter.detach()), ranks.rank == 0
    if not planned.splits:
        return part.cpu() if is_first else None
    cut = {split.axis for split in planned.splits}
    view = view_of(*cut)
    held, *inner = box = planned.box(ranks.mesh, ranks.coordinates)
    gives = all(box) and not any(ranks.coordinates[axis] for axis in view if axis not in cut)
    gathered = torch.empty(planned.shape, dtype=part.dtype) if is_first else None
    rows = max(GATHER_PIECE_BYTES // (math.prod(planned.shape[1:]) * part.element_size()), 1)
    for start in range(0, planned.shape[0], rows):
        stop = min(start + rows, planned.shape[0])
        piece = torch.zeros((stop - start, *planned.shape[1:]), dtype=part.dtype, device=ranks.device)
        low, high = max(start, held.start), min(stop, held.stop)
        if gives and low < high:
            piece[slices((range(low - start, high - start), *inner))] = part[low - held.start : high - held.start]
        dist.reduce(piece, dst=0)
        if gathered is not None:
            gathered[start:stop] = piece
    return gathered
