"""Whether the chosen layout fits the memory of a device, and of a node's host."""

from collections.abc import Iterator
from functools import cache

from shardplan.compiler.hints.memory import memory_hint
from shardplan.compiler.job import Job, Resolve
from shardplan.compiler.wording import gib
from shardplan.schemas import codes
from shardplan.schemas.base import GIB
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.plan import PlannedCluster, host_bytes_of, least_host_bytes_of
from shardplan.schemas.plan.estimates import Memory

# A job that needs more, and does not say what its nodes have, gets a warning.
COMMON_HOST_BYTES = 256 * GIB


def _device_need(memory: Memory) -> str:
    when = memory.at_peak.when if memory.peak_bytes >= memory.export_peak_bytes else "the export"
    tensors = f"{gib(memory.needed_bytes - memory.headroom_bytes)} of tensors in {when}"
    return f"each device needs {gib(memory.needed_bytes)} ({tensors}, {gib(memory.headroom_bytes)} of headroom)"


def _host_need(memory: Memory, cluster: PlannedCluster) -> str:
    parts = []
    if cluster.device_type == "cpu":
        parts.append(f"{cluster.devices_per_node} x {gib(memory.needed_bytes)} for its ranks")
    if memory.host.offload_bytes:
        parts.append(f"{gib(memory.host.offload_bytes)} offloaded")
    if memory.host.activation_bytes:
        parts.append(f"{gib(memory.host.activation_bytes)} of activations")
    parts.append(f"{gib(max(memory.host.load_bytes, memory.host.export_bytes))} to load or export")
    return f"a node needs {gib(host_bytes_of(memory, cluster))} of host memory ({', '.join(parts)})"


def fit_diagnostics(job: Job, memory: Memory, resolve: Resolve) -> Iterator[Diagnostic]:
    """Where only guessed activations pass a limit, the diagnostic is a warning."""
    cluster = job.cluster
    host_bytes, host_limit = host_bytes_of(memory, cluster), cluster.host_memory_bytes
    hint = cache(lambda: memory_hint(job, host_bytes, resolve))
    if host_limit is None and host_bytes > COMMON_HOST_BYTES:
        message = f"{_host_need(memory, cluster)}, and many have {gib(COMMON_HOST_BYTES)} or less"
        advice = "set cluster.host_memory_gib to what a node has, so that the compiler plans for it"
        yield codes.HOST_MAY_NOT_FIT.at("cluster", message, advice)
    elif host_limit is not None and host_bytes > host_limit:
        is_certain = memory.traced or least_host_bytes_of(memory, cluster) > host_limit
        code = codes.HOST_DOES_NOT_FIT if is_certain else codes.HOST_MAY_NOT_FIT
        yield code.at("cluster.host_memory_gib", f"{_host_need(memory, cluster)}, and has {gib(host_limit)}", hint())
    if cluster.memory_bytes is not None and memory.needed_bytes > cluster.memory_bytes:
        state = memory.parameter_bytes + memory.gradient_bytes + memory.optimizer_bytes
        code = codes.DOES_NOT_FIT if memory.traced or state > cluster.memory_bytes else codes.MAY_NOT_FIT
        yield code.at(
            "cluster", f"{_device_need(memory)}, and {cluster.device} has {gib(cluster.memory_bytes)}", hint()
        )
