"""Scales a mesh down to the ranks at hand, keeping every axis that it uses."""

import math

from shardplan.compiler.parallel.mesh import divisors
from shardplan.schemas.mesh import Mesh, Parallel


def scaled_down(mesh: Mesh, most_ranks: int) -> Parallel:
    """No axis falls below 2, so the result may need more."""

    def sizes(degree: int, room: int) -> range:
        return range(min(degree, 2), max(min(degree, room), min(degree, 2)) + 1)

    meshes = (
        (replicate, sizes(mesh.shard, most_ranks // (replicate * tensor))[-1], tensor)
        for tensor in divisors(mesh.tensor)[mesh.tensor > 1 :]
        for replicate in sizes(mesh.replicate, most_ranks // tensor)
    )
    # As many ranks as there are, if some mesh uses them all.
    best = max(meshes, key=lambda each: math.prod(each) if math.prod(each) <= most_ranks else -math.prod(each))
    degrees = dict(zip(("replicate", "shard", "tensor"), best, strict=True))
    within_replica = degrees["shard"] * degrees["tensor"]
    # Experts that were also sharded stay so, if there is room.
    ceiling = min(mesh.expert, within_replica // min(mesh.expert_shard, 2))
    legal = divisors(within_replica)[1:] if mesh.expert > 1 else [1]
    return Parallel(**degrees, expert=max((each for each in legal if each <= ceiling), default=legal[0]))
