"""Scales a mesh down to the ranks at hand, keeping every axis that it uses."""

from collections.abc import Iterator

from shardplan.compiler.parallel.mesh import divisors
from shardplan.schemas.mesh import Mesh, Parallel


def _degrees(original: int, room: int) -> range:
    """The degrees to try for an axis. An axis that is in use keeps at least 2, even if there is no room for that."""
    smallest = min(original, 2)
    largest = max(min(original, room), smallest)
    return range(smallest, largest + 1)


def _dense_candidates(mesh: Mesh, most_ranks: int) -> Iterator[Parallel]:
    """The tensor degree must divide the original, so that it divides the model's sizes. FSDP takes the ranks left."""
    for tensor in divisors(mesh.tensor):
        if tensor < min(mesh.tensor, 2):
            continue
        for pipeline in _degrees(mesh.pipeline, most_ranks // tensor):
            for context in _degrees(mesh.context, most_ranks // (tensor * pipeline)):
                data_ranks = most_ranks // (tensor * pipeline * context)
                for replicate in _degrees(mesh.replicate, data_ranks):
                    shard = _degrees(mesh.shard, data_ranks // replicate)[-1]
                    yield Parallel(replicate=replicate, shard=shard, context=context, tensor=tensor, pipeline=pipeline)


def _expert_degree(mesh: Mesh, dense: Parallel) -> int:
    if mesh.expert == 1:
        return 1
    legal = [degree for degree in divisors(dense.expert_span) if degree > 1]
    # Experts that were also sharded stay so, if there is room.
    ceiling = min(mesh.expert, dense.expert_span // min(mesh.expert_shard, 2))
    return max((degree for degree in legal if degree <= ceiling), default=legal[0])


def scaled_down(mesh: Mesh, most_ranks: int) -> Parallel:
    """The largest mesh of at most `most_ranks` with the same active axes. If there is none, the smallest above that."""
    candidates = list(_dense_candidates(mesh, most_ranks))
    if fitting := [each for each in candidates if each.devices <= most_ranks]:
        dense = max(fitting, key=lambda each: each.devices)
    else:
        dense = min(candidates, key=lambda each: each.devices)
    return Parallel(**dense.fields_except("expert"), expert=_expert_degree(mesh, dense))
