"""Shares out the initial values that can only be computed whole, such as a quantised matrix."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.distributed as dist

from shardplan.runtime.parallel.control import from_every_rank
from shardplan.runtime.parallel.ranks import Ranks
from shardplan.runtime.parallel.transfer import broadcast_in_pieces
from shardplan.runtime.tensors import TORCH_DTYPES
from shardplan.schemas.plan.layout import PlannedParameter

Compute = Callable[[PlannedParameter], torch.Tensor]


def computed_in_turns(
    parameters: Sequence[PlannedParameter], compute: Compute, ranks: Ranks
) -> Iterator[tuple[PlannedParameter, torch.Tensor]]:
    """A collective. Yields each weight whole, on every rank. In a turn, each rank computes one of them."""

    def empty(planned: PlannedParameter) -> torch.Tensor:
        return torch.empty(planned.shape, dtype=TORCH_DTYPES[planned.dtype], device=ranks.device)

    def compute_own(turn: Sequence[PlannedParameter]) -> None:
        if ranks.rank < len(turn):
            planned = turn[ranks.rank]
            own.append(compute(planned).to(ranks.device, TORCH_DTYPES[planned.dtype]).contiguous())

    own: list[torch.Tensor] = []
    # A turn lasts as long as its largest weight takes, so weights of one size go together.
    by_size = sorted(parameters, key=lambda planned: planned.elements, reverse=True)
    world_size = dist.get_world_size()
    for start in range(0, len(by_size), world_size):
        turn = by_size[start : start + world_size]
        from_every_rank(partial(compute_own, turn))  # a slow disk is waited for here, where there is no timeout
        for source, planned in enumerate(turn):
            whole = own.pop() if source == ranks.rank else empty(planned)
            broadcast_in_pieces(whole, source, ranks.device)
            yield planned, whole
