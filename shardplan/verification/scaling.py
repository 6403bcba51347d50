"""Scales a mesh down to the ranks at hand, keeping every axis that it uses."""

import math

from shardplan.compiler.mesh import divisors
from shardplan.schemas.layout import Mesh
from shardplan.schemas.spec import Parallel


def scaled_down(mesh: Mesh, most_ranks: int) -> Parallel:
    """No axis falls below 2, so the result may need up to 8 ranks."""
    degrees = {"replicate": mesh.replicate, "shard": mesh.shard, "tensor": mesh.tensor}
    while math.prod(degrees.values()) > most_ranks and max(degrees.values()) > 2:
        largest = max(degrees, key=lambda axis: degrees[axis])
        degrees[largest] = max(degrees[largest] // 2, 2)
    within_replica = degrees["shard"] * degrees["tensor"]
    # Experts that were also sharded stay so, if there is room.
    ceiling = min(mesh.expert, within_replica // min(mesh.expert_shard, 2))
    legal = divisors(within_replica)[1:] if mesh.expert > 1 else [1]
    return Parallel(**degrees, expert=max((each for each in legal if each <= ceiling), default=legal[0]))
