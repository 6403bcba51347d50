"""Tries a collective on each process group of the mesh."""

from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

from shardplan.runtime.parallel.ranks import Ranks
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError, in_brief
from shardplan.schemas.mesh import Axis

# Large enough to take the transport that gradients will.
_ELEMENTS = 2**18
_PATIENCE = timedelta(minutes=5)


def _all_reduce_is_right(group: dist.ProcessGroup, device: torch.device) -> bool:
    # Small whole numbers, so that the sum is exact on any number of ranks.
    values = torch.full((_ELEMENTS,), 1.0 + group.rank() % 3, device=device)
    dist.all_reduce(values, group=group, async_op=True).wait(_PATIENCE)
    return bool((values == sum(1 + rank % 3 for rank in range(group.size()))).all())


def _all_to_all_is_right(group: dist.ProcessGroup, device: torch.device) -> bool:
    sent = torch.full((group.size(),), float(group.rank()), device=device)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group, async_op=True).wait(_PATIENCE)
    return received.tolist() == list(range(group.size()))


def _ring_is_right(group: dist.ProcessGroup, device: torch.device) -> bool:
    """NCCL connects two ranks at their first send. The first rank starts, so that no two wait for each other."""
    place, size = group.rank(), group.size()
    before, after = (dist.get_global_rank(group, (place + step) % size) for step in (-1, 1))
    sent = torch.full((_ELEMENTS,), float(place), device=device)
    received = torch.empty_like(sent)
    transfers = [partial(dist.irecv, received, before, group), partial(dist.isend, sent, after, group)]
    for start in transfers if place else reversed(transfers):
        if transfer := start():
            transfer.wait(_PATIENCE)
    return bool((received == (place - 1) % size).all())


def _failed(ranks: Ranks, group_name: str, problem: str) -> ShardplanError:
    message = f"on rank {ranks.rank}, a test collective over {group_name} {problem}"
    hint = "run again with NCCL_DEBUG=INFO, and check the links between these devices"
    return ShardplanError(codes.COLLECTIVE_FAILED.at("cluster", message, hint))


def require_collectives(ranks: Ranks) -> None:
    """A collective."""
    groups = {f"the {axis} axis": ranks.submesh(axis).get_group() for axis in ranks.mesh.used_axes}
    if ranks.mesh.devices > 1 and dist.group.WORLD:
        groups["all ranks"] = dist.group.WORLD
    # A rank with a wrong result goes on, since the others may have got the right one and would wait for it.
    wrong = []
    for name, group in groups.items():
        try:
            is_right = _all_reduce_is_right(group, ranks.device)
            if name in (f"the {Axis.EXPERT} axis", f"the {Axis.CONTEXT} axis"):
                is_right &= _all_to_all_is_right(group, ranks.device)
            if name == f"the {Axis.PIPELINE} axis":
                is_right &= _ring_is_right(group, ranks.device)
        except RuntimeError as error:
            raise _failed(ranks, name, f"failed: {in_brief(error)}") from None
        if not is_right:
            wrong.append(name)
    if wrong:
        raise _failed(ranks, wrong[0], "gave a wrong result")
