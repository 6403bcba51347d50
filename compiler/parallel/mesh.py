"""The device mesh: whether the degrees fit the cluster."""

import math
from collections.abc import Iterator

from shardplan.compiler.wording import either
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.mesh import Mesh, Parallel
from shardplan.schemas.spec import Cluster, Spec


def divisors(number: int) -> list[int]:
    small = [factor for factor in range(1, math.isqrt(number) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})


def mesh_of(parallel: Parallel) -> Mesh:
    return Mesh(
        replicate=parallel.replicate,
        shard=parallel.shard,
        tensor=parallel.tensor,
        expert_shard=parallel.shard * parallel.tensor // parallel.expert,
        expert=parallel.expert,
    )


def mesh_errors(spec: Spec) -> Iterator[Diagnostic]:
    if spec.parallel == "auto":
        return
    parallel, devices = spec.parallel, spec.cluster.devices
    used, others = parallel.replicate * parallel.shard * parallel.tensor, parallel.replicate * parallel.tensor
    if used != devices:
        product = f"replicate {parallel.replicate} x shard {parallel.shard} x tensor {parallel.tensor}"
        fix = f"shard: {devices // others}" if devices % others == 0 else f"parallel: {{shard: {devices}}}"
        message = f"{product} is {used}, but the cluster has {devices} device{'s' * (devices > 1)}"
        yield codes.MESH_SIZE.at("parallel", message, f"set {fix}, or remove `parallel` to let the compiler choose")
    within_replica = parallel.shard * parallel.tensor
    if within_replica % parallel.expert:
        message = f"expert={parallel.expert} does not divide shard x tensor, which is {within_replica}"
        hint = f"expert may be {either(divisors(math.gcd(within_replica, devices)))} on this mesh"
        yield codes.EXPERT_MESH.at("parallel.expert", message, hint)


def node_crossings(cluster: Cluster, mesh: Mesh) -> Iterator[Diagnostic]:
    """Tensor and expert groups are runs of neighbouring ranks, and talk in every layer."""
    for axis, degree in (("tensor", mesh.tensor), ("expert", mesh.expert)):
        if cluster.nodes > 1 and cluster.devices_per_node % degree:
            message = f"{axis}={degree} spans nodes of {cluster.devices_per_node}: every layer waits for the network"
            hint = f"{axis} stays inside a node at {either(divisors(math.gcd(cluster.devices_per_node, degree)))}"
            yield codes.CROSSES_NODES.at(f"parallel.{axis}", message, hint)
