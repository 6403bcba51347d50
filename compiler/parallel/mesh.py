"""The device mesh: whether the degrees fit the cluster."""

import math
from collections.abc import Iterable, Iterator

from shardplan.compiler.wording import either
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.mesh import DENSE_VIEW, LAYER_AXES, REGROUPED_AXES, TOKEN_AXES, Axis, Mesh, Parallel
from shardplan.schemas.spec import Cluster, Spec


def divisors(number: int) -> list[int]:
    small = [factor for factor in range(1, math.isqrt(number) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})


def _named(axes: Iterable[Axis], parallel: Parallel) -> list[Axis]:
    """A message leaves out the two axes that few jobs have, unless this one does."""
    return [axis for axis in axes if axis not in (Axis.CONTEXT, Axis.PIPELINE) or parallel.size(axis) > 1]


def mesh_errors(spec: Spec) -> Iterator[Diagnostic]:
    if spec.parallel == "auto":
        return
    parallel = spec.parallel
    devices = spec.cluster.devices
    if parallel.devices != devices:
        product = " x ".join(f"{axis} {parallel.size(axis)}" for axis in _named(DENSE_VIEW, parallel))
        message = f"{product} is {parallel.devices}, but the cluster has {devices} device{'s' if devices > 1 else ''}"
        hint = f"remove `parallel` to let the compiler choose, or make the product {devices}"
        yield codes.MESH_SIZE.at("parallel", message, hint)
    span = parallel.expert_span
    if span % parallel.expert:
        message = (
            f"expert={parallel.expert} does not divide {' x '.join(_named(REGROUPED_AXES, parallel))}, which is {span}"
        )
        yield codes.EXPERT_MESH.at("parallel.expert", message, "expert must divide that, and the number of experts")


def node_crossings(cluster: Cluster, mesh: Mesh) -> Iterator[Diagnostic]:
    """Warns of an axis that communicates in every layer and does not stay inside a node."""
    per_node = cluster.devices_per_node
    for axis in mesh.active((*LAYER_AXES, *TOKEN_AXES)):
        degree, stride = mesh.size(axis), mesh.stride(axis)
        if cluster.nodes > 1 and per_node % (stride * degree):
            inside = [each for each in divisors(degree) if each == 1 or per_node % (stride * each) == 0]
            message = f"{axis}={degree} spans nodes of {per_node}: every layer waits for the network"
            hint = f"{axis} stays inside a node at {either(inside)}"
            if axis in DENSE_VIEW:
                hint += ", with shard raised to match"
            yield codes.CROSSES_NODES.at(f"parallel.{axis}", message, hint)
