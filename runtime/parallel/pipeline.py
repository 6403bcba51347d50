"""Moves tensors between a pipeline's stages."""

from collections import deque
from collections.abc import Sequence

import torch
import torch.distributed as dist

from shardplan.runtime.parallel.ranks import Ranks
from shardplan.schemas.mesh import Axis

# A sent tensor lives until its send is waited for. In the schedule's order, waiting for an earlier send cannot hang.
_MESSAGES_UNDER_WAY = 2
_PIECE_ELEMENTS = 2**24


def _rank_of(stage: int, ranks: Ranks) -> int:
    """The rank that has the stage, and differs from this one only along the pipeline axis."""
    mesh = ranks.mesh
    return ranks.rank + (stage % mesh.pipeline - ranks.coordinates[Axis.PIPELINE]) * mesh.stride(Axis.PIPELINE)


def _wait_for(transfers: Sequence[dist.Work | None]) -> None:
    for transfer in filter(None, transfers):
        transfer.wait()


class Arrival:
    """Tensors that are being received."""

    def __init__(self, tensors: Sequence[torch.Tensor], transfers: Sequence[dist.Work | None]) -> None:
        self._tensors, self._transfers = tensors, transfers

    def tensors(self) -> Sequence[torch.Tensor]:
        _wait_for(self._transfers)
        return self._tensors


class Messages:
    """Between two ranks, messages arrive in the order in which they were sent."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._group = ranks, ranks.submesh(Axis.PIPELINE).get_group()
        self._under_way: deque[list[dist.Work | None]] = deque()

    def send(self, tensors: Sequence[torch.Tensor], to_stage: int) -> None:
        if len(self._under_way) == _MESSAGES_UNDER_WAY:
            _wait_for(self._under_way.popleft())
        peer = _rank_of(to_stage, self._ranks)
        self._under_way.append([dist.isend(each.detach().contiguous(), peer, self._group) for each in tensors])

    def receive(self, into: Sequence[torch.Tensor], from_stage: int) -> Arrival:
        peer = _rank_of(from_stage, self._ranks)
        return Arrival(into, [dist.irecv(each, peer, self._group) for each in into])

    def finish(self) -> None:
        while self._under_way:
            _wait_for(self._under_way.popleft())


def sum_between_ends(gradient: torch.Tensor, ranks: Ranks) -> None:
    """Sums in place, between the ranks of the first and the last stage. Only those call it."""
    group, is_first = ranks.submesh(Axis.PIPELINE).get_group(), ranks.coordinates[Axis.PIPELINE] == 0
    peer = _rank_of(-1 if is_first else 0, ranks)
    for piece in gradient.view(-1).split(_PIECE_ELEMENTS) if gradient.numel() else ():
        own = piece.to(ranks.device)
        other = torch.empty_like(own)
        if is_first:
            dist.send(own, peer, group)
        dist.recv(other, peer, group)
        if not is_first:
            dist.send(own, peer, group)
        piece.add_(other.to(piece.device))
