"""Sets a worker's GPU amounts and node count."""

from shardplan.schemas.codes import serving as codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.serving.dynamo.workers import Section, Worker, section_at
from shardplan.serving.writer import Launch

_RDMA = "rdma/ib"


def _ensure_section(parent: Section, key: str) -> Section:
    """The mapping at `key`, which is added if it is missing."""
    if parent.get(key) is None:
        parent[key] = {}
    section = parent[key]
    if not isinstance(section, dict):
        raise ShardplanError(codes.CANNOT_EDIT.at("", f"the worker's {key} is not a mapping", "fix or remove it"))
    return section


def _is_gpu(key: object) -> bool:
    return str(key).rpartition("/")[2] == "gpu"


def set_resources(worker: Worker, launch: Launch) -> None:
    """Changes the worker in place. Every GPU and RDMA amount becomes the number of GPUs in one pod."""
    resources = _ensure_section(worker.member if worker.is_alpha else worker.container, "resources")
    limits = _ensure_section(resources, "limits")
    if not any(map(_is_gpu, (*limits, *section_at(limits, "custom")))):
        limits["gpu" if worker.is_alpha else "nvidia.com/gpu"] = str(launch.gpus_per_pod)
    for owner in (worker.member, worker.container):
        for place in (("limits",), ("requests",), ("limits", "custom"), ("requests", "custom")):
            amounts = section_at(owner, "resources", *place)
            amounts.update({key: str(launch.gpus_per_pod) for key in amounts if _is_gpu(key) or key == _RDMA})
    if launch.nodes > 1:
        _ensure_section(worker.member, "multinode")["nodeCount"] = launch.nodes
    else:
        worker.member.pop("multinode", None)
