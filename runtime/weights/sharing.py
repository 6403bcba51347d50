"""Shares out the initial values that can only be computed whole, such as a quantised matrix."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import zip_longest

import torch

from shardplan.runtime.parallel.control import from_every_rank
from shardplan.runtime.parallel.ranks import Ranks
from shardplan.runtime.parallel.transfer import broadcast_in_pieces
from shardplan.runtime.tensors import TORCH_DTYPES
from shardplan.schemas.mesh import Axis
from shardplan.schemas.plan.layout import Layout, PlannedParameter

Compute = Callable[[PlannedParameter], torch.Tensor]


def _work_by_rank(parameters: Sequence[PlannedParameter], layout: Layout) -> list[list[PlannedParameter]]:
    """In a pipeline, a weight goes to one of the ranks that have its stage."""
    mesh, stages = layout.mesh, layout.stages_by_parameter()
    by_place: list[list[PlannedParameter]] = [[] for _ in range(mesh.pipeline)]
    # A turn lasts as long as its largest weight takes, so weights of one size go together.
    for planned in sorted(parameters, key=lambda planned: planned.elements, reverse=True):
        by_place[min(stages[planned.name]) % mesh.pipeline].append(planned)
    in_a_stage = mesh.stride(Axis.PIPELINE)
    return [own[first::in_a_stage] for own in by_place for first in range(in_a_stage)]


def computed_in_turns(
    parameters: Sequence[PlannedParameter], compute: Compute, layout: Layout, ranks: Ranks
) -> Iterator[tuple[PlannedParameter, torch.Tensor]]:
    """A collective. Yields each weight whole, on the ranks that have its stage. In a turn, each rank computes one."""
    local = {each.name for each in layout.local_parameters(ranks.coordinates)}

    def empty(planned: PlannedParameter) -> torch.Tensor:
        device = ranks.device if planned.name in local else "meta"
        return torch.empty(planned.shape, dtype=TORCH_DTYPES[planned.dtype], device=device)

    def compute_own(planned: PlannedParameter | None) -> None:
        if planned:
            own.append(compute(planned).to(ranks.device, TORCH_DTYPES[planned.dtype]).contiguous())

    own: list[torch.Tensor] = []
    for turn in zip_longest(*_work_by_rank(parameters, layout)):
        from_every_rank(partial(compute_own, turn[ranks.rank]))  # a slow disk is waited for here, with no timeout
        for source, planned in enumerate(turn):
            if planned is None:
                continue
            whole = own.pop() if source == ranks.rank else empty(planned)
            broadcast_in_pieces(whole, source, ranks.device)
            if planned.name in local:
                yield planned, whole
