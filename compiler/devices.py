"""The devices that a cluster can name."""

from returns.result import Failure, Success

from shardplan.compiler.results import Checked
from shardplan.compiler.wording import either, suggest
from shardplan.schemas import codes
from shardplan.schemas.base import GIB
from shardplan.schemas.plan import PlannedCluster
from shardplan.schemas.spec import Cluster

MAX_DEVICES = 2**20

# What the driver reports as total memory, rounded down.
MEMORY_GIB = {
    "a100-40gb": 39.3,
    "a100-80gb": 79.1,
    "h100-80gb": 79.1,
    "h200-141gb": 139.7,
    "b200-180gb": 178.3,
    "l4-24gb": 21.9,
    "l40s-48gb": 44.3,
    "rtx4090-24gb": 23.5,
    "mi300x-192gb": 191.9,
}


def _table_name(device: str) -> str:
    """`H200` means `h200-141gb`, since only one size of it exists."""
    sizes = [name for name in MEMORY_GIB if name.partition("-")[0] == device.lower()]
    return sizes[0] if len(sizes) == 1 else device.lower()


def resolve_cluster(cluster: Cluster) -> Checked[PlannedCluster]:
    device = _table_name(cluster.device)
    memory_gib = cluster.memory_gib or MEMORY_GIB.get(device)
    if cluster.devices > MAX_DEVICES:
        message = f"{cluster.devices} devices is past the limit of {MAX_DEVICES}"
        return Failure((codes.TOO_MANY_DEVICES.at("cluster", message, "lower nodes or devices_per_node"),))
    if memory_gib is None and device != "cpu":
        known = ["cpu", *MEMORY_GIB]
        hint = f"{suggest(device, known, f'use {either(known)}.')} Any other GPU needs memory_gib"
        return Failure((codes.UNKNOWN_DEVICE.at("cluster.device", f"unknown device {cluster.device}", hint),))
    return Success(
        PlannedCluster(
            nodes=cluster.nodes,
            devices_per_node=cluster.devices_per_node,
            device=device,
            device_type="cpu" if device == "cpu" else "cuda",
            memory_bytes=None if memory_gib is None else int(memory_gib * GIB),
        )
    )
