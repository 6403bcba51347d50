"""Reads and sets a worker's GPU amounts and node count."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardplan.compiler.serving.needs import RACK_SCALE_NODE, node_size_of
from shardplan.schemas.codes import serving as codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.serving.dynamo.workers import Section, Worker, section_at
from shardplan.serving.writer import Launch

RDMA = "rdma/ib"


class Pods(NamedTuple):
    """Of one replica of a worker."""

    nodes: int
    gpus_each: int | None
    """None if the worker asks for no GPUs, or not by a plain number."""
    has_variable_nodes: bool = False
    has_variable_gpus: bool = False


def as_count(value: object) -> int | None:
    text = str(value)
    return int(text) if text.isascii() and text.isdigit() and len(text) < 10 else None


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


def amounts_of(worker: Worker) -> Iterator[Section]:
    """Each section of the worker that lists resources."""
    for owner in (worker.member, worker.container):
        for place in (("limits",), ("requests",), ("limits", "custom"), ("requests", "custom")):
            yield section_at(owner, "resources", *place)


def pods_of(worker: Worker) -> Pods:
    gpus = next((amounts[key] for amounts in amounts_of(worker) for key in amounts if _is_gpu(key)), None)
    nodes = section_at(worker.member, "multinode").get("nodeCount")
    are_variables = (count is not None and as_count(count) is None for count in (nodes, gpus))
    return Pods(as_count(nodes) or 1, as_count(gpus) or None, *are_variables)


def pod_spec_of(worker: Worker) -> Section:
    return section_at(worker.member, *(("extraPodSpec",) if worker.is_alpha else ("podTemplate", "spec")))


def node_size_in(worker: Worker, workers: Sequence[Worker]) -> int | None:
    """The GPUs in a node, if the deployment tells: a worker that spans nodes fills them, a selector names them,
    or the worker claims a compute domain, which joins the nodes of a rack.
    """
    own = pods_of(worker)
    if (own.nodes > 1 or own.has_variable_nodes) and own.gpus_each:
        return own.gpus_each
    placement = json.dumps([pod_spec_of(worker).get(key) for key in ("nodeSelector", "affinity")], default=str)
    spanning = [pods.gpus_each for pods in map(pods_of, workers) if pods.nodes > 1 and pods.gpus_each]
    claims = json.dumps(pod_spec_of(worker).get("resourceClaims"), default=str)
    in_a_rack = RACK_SCALE_NODE if re.search("compute.?domain", claims, re.IGNORECASE) else None
    size = max(spanning, default=node_size_of(placement) or in_a_rack)
    return size and max(size, own.gpus_each or 0)


def set_resources(worker: Worker, launch: Launch) -> None:
    """Changes the worker in place. Every GPU and RDMA amount becomes the number of GPUs in one pod."""
    resources = _ensure_section(worker.member if worker.is_alpha else worker.container, "resources")
    limits = _ensure_section(resources, "limits")
    if not any(map(_is_gpu, (*limits, *section_at(limits, "custom")))):
        limits["gpu" if worker.is_alpha else "nvidia.com/gpu"] = str(launch.gpus_per_pod)
    for amounts in amounts_of(worker):
        amounts.update({key: str(launch.gpus_per_pod) for key in amounts if _is_gpu(key) or key == RDMA})
    if launch.nodes > 1:
        _ensure_section(worker.member, "multinode")["nodeCount"] = launch.nodes
    else:
        worker.member.pop("multinode", None)
