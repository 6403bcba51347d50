"""This process's place in the job: its device, its process group and its meshes."""

import os
from dataclasses import dataclass
from datetime import timedelta
from functools import cache, cached_property

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from shardplan.runtime.compat.torch import set_group_timeout
from shardplan.runtime.parallel.control import connecting_on_demand, require_one_plan
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.mesh import DENSE_VIEW, EXPERT_VIEW, JOINED_VIEW, Axis, Mesh, view_of
from shardplan.schemas.plan import Plan, PlannedCluster

_ONLY_IF_USED = (Axis.PIPELINE, Axis.CONTEXT)


@cache
def _view(device_type: str, mesh: Mesh, axes: tuple[Axis, ...], group: dist.ProcessGroup) -> DeviceMesh:
    """Cached, because a mesh opens process groups. `group` is the world group."""
    axes = tuple(axis for axis in axes if axis not in _ONLY_IF_USED or mesh.size(axis) > 1)
    with connecting_on_demand(group.size()):
        return init_device_mesh(device_type, tuple(map(mesh.size, axes)), mesh_dim_names=tuple(map(str, axes)))


@dataclass(frozen=True)
class Ranks:
    mesh: Mesh
    device: torch.device
    rank: int
    dense: DeviceMesh
    joined: DeviceMesh
    expert: DeviceMesh

    def submesh(self, *axes: Axis, of_experts: bool = False) -> DeviceMesh:
        names = tuple(map(str, axes))
        if of_experts or view_of(*axes) == EXPERT_VIEW:
            return self.expert[names]
        # FSDP needs its mesh and the tensor axis to come from one view.
        return (self.joined if set(names) <= set(self.joined.mesh_dim_names or ()) else self.dense)[names]

    def sum_over(self, tensor: torch.Tensor, axes: tuple[Axis, ...]) -> None:
        for axis in self.mesh.active(axes):
            dist.all_reduce(tensor, group=self.submesh(axis).get_group())

    @cached_property
    def coordinates(self) -> dict[Axis, int]:
        return self.mesh.coordinates(self.rank)

    @property
    def data_rank(self) -> int:
        """Which share of a step's examples this rank gets."""
        return self.mesh.data_rank(self.rank)

    @property
    def data_ranks(self) -> int:
        return self.mesh.data_ranks


def require_devices(cluster: PlannedCluster) -> None:
    present = torch.cuda.device_count()
    if cluster.device_type == "cuda" and present < cluster.devices_per_node:
        message = f"the plan needs {cluster.devices_per_node} x {cluster.device} on this node, which has {present} GPUs"
        raise ShardplanError(codes.WORLD_SIZE.at("cluster", message, "run it on the cluster that the spec describes"))


def require_world_size(cluster: PlannedCluster) -> None:
    started = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))
    planned = cluster.nodes * cluster.devices_per_node
    if started != planned:
        message = f"the plan is for a world size of {planned}, and the job was started with {started}"
        hint = f"use torchrun --nnodes {cluster.nodes} --nproc-per-node {cluster.devices_per_node}, or compile again"
        raise ShardplanError(codes.WORLD_SIZE.at("cluster", message, hint))


def join_ranks(plan: Plan) -> Ranks:
    """Starts the process group, unless the caller already has."""
    require_world_size(plan.cluster)
    device = torch.device("cpu")
    if plan.cluster.device_type == "cuda":
        require_devices(plan.cluster)
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        if "WORLD_SIZE" in os.environ:
            with connecting_on_demand(plan.cluster.devices):
                dist.init_process_group(backend)
        else:
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    require_one_plan(plan.fingerprint)
    return ranks_on(plan.layout.mesh, device)


def ranks_on(mesh: Mesh, device: torch.device) -> Ranks:
    """Arranges the ranks of the open process group as the mesh."""
    dense = _view(device.type, mesh, DENSE_VIEW, dist.group.WORLD)
    joined = _view(device.type, mesh, JOINED_VIEW, dist.group.WORLD) if mesh.context > 1 else dense
    expert = _view(device.type, mesh, EXPERT_VIEW, dist.group.WORLD) if mesh.expert > 1 else dense
    return Ranks(mesh, device, dist.get_rank(), dense, joined, expert)


def wait_at_most(ranks: Ranks, seconds: int) -> None:
    """Sets the timeout of the collectives on every group. A mesh's groups do not take that of the world."""
    views = (ranks.dense, ranks.joined, ranks.expert)
    for group in {dist.group.WORLD, *(group for view in views for group in view.get_all_groups())}:
        set_group_timeout(group, timedelta(seconds=seconds))
