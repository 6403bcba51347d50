"""Why a job would run out of memory, and the smallest change that is known to make it fit."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from shardplan.compiler.adapters import is_full_fine_tuning
from shardplan.compiler.job import Job
from shardplan.compiler.memory.estimate import room_for_tensors
from shardplan.compiler.search.folding import Folded, fold
from shardplan.compiler.search.ranking import Option, smallest_per_mesh
from shardplan.compiler.search.space import with_cluster, with_parallel
from shardplan.compiler.wording import degrees_of, gib
from shardplan.schemas import codes
from shardplan.schemas.base import Frozen
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.plan import PlannedCluster
from shardplan.schemas.plan.estimates import Memory
from shardplan.schemas.spec import Cluster, Spec
from shardplan.schemas.spec.adapters import Lora, QLora
from shardplan.schemas.spec.data import Data

Resolve = Callable[[Spec], Job | None]
"""Runs the passes that come before the search. It returns None if the spec has an error."""

MOST_DEVICES_TRIED = 2**14
_COUNTS_TRIED = 64
_SHORTEST_SUGGESTED = 128


def _smallest_fit(folded: Folded, resolve: Resolve) -> Option | None:
    room = room_for_tensors(folded.job.cluster)
    if folded.state_bytes > room * folded.job.spec.cluster.devices:
        return None
    for option in smallest_per_mesh(folded):
        if option.tensor_bytes <= room and resolve(with_parallel(option.estimator.job.spec, option.parallel)):
            return option
    return None


def _fit_of_spec(spec: Spec, resolve: Resolve) -> Option | None:
    job = resolve(spec)
    return _smallest_fit(fold(job), resolve) if job else None


def fewest_devices(job: Job, resolve: Resolve) -> Cluster | None:
    """The smallest cluster that fits with some mesh: part of one node, or whole nodes. None: there is none."""
    automatic = resolve(with_parallel(job.spec, "auto"))
    if automatic is None:
        return None
    folded = fold(automatic)
    per_node = job.cluster.devices_per_node

    def cluster_if_fits(nodes: int, devices: int = per_node) -> Cluster | None:
        size = ("nodes", "devices_per_node")
        cluster = Cluster(**job.spec.cluster.fields_except(*size), nodes=nodes, devices_per_node=devices)
        planned = PlannedCluster(**job.cluster.fields_except(*size), nodes=nodes, devices_per_node=devices)
        resized = replace(folded.job, spec=with_cluster(folded.job.spec, cluster), cluster=planned)
        return cluster if _smallest_fit(replace(folded, job=resized), resolve) else None

    most_in_node = min(per_node, _COUNTS_TRIED)
    if cluster_if_fits(1, most_in_node):
        clusters = (cluster_if_fits(1, devices) for devices in range(1, most_in_node + 1))
        return next(filter(None, clusters))
    enough_nodes = 1
    while not cluster_if_fits(enough_nodes):
        enough_nodes *= 2
        if enough_nodes * per_node > MOST_DEVICES_TRIED:
            return None
    # Bisection would not work: a count that divides the experts may fit where a larger one does not.
    too_few_nodes = enough_nodes // 2
    step = max(too_few_nodes // _COUNTS_TRIED, 1)
    node_counts = [*range(too_few_nodes + step, enough_nodes, step), enough_nodes]
    return next(filter(None, map(cluster_if_fits, node_counts)))


def _with_key(spec: Spec, section: str, key: str, value: object) -> Spec:
    """The spec that the user would have after writing `section.key: value`. It is validated as theirs would be."""
    current: Frozen = getattr(spec, section) or Data(path="data")
    changed = type(current).model_validate({**current.fields_except(key), key: value})
    return Spec.model_validate({**spec.fields_except(section), section: changed})


def _with_auto_settings(spec: Spec) -> Iterator[tuple[str, Spec]]:
    """The spec with `auto` for each fixed setting that costs memory, and last with `auto` for all of them."""
    train, sharding = spec.train, spec.sharding
    fixed = [
        (section, key)
        for section, key, costs_memory in (
            ("sharding", "defer_reduction", sharding.defer_reduction is True),
            ("sharding", "keep_gathered", sharding.keep_gathered is True),
            ("train", "micro_batch_tokens", train.micro_batch_tokens != "auto"),
            ("train", "activation_checkpointing", train.activation_checkpointing is False),
        )
        if costs_memory
    ]
    for section, key in fixed:
        yield f"{section}.{key}: auto", _with_key(spec, section, key, "auto")
    for section, key in fixed:
        spec = _with_key(spec, section, key, "auto")
    yield " and ".join(f"{section}.{key}: auto" for section, key in fixed), spec


def _compromises(job: Job) -> Iterator[tuple[str, Spec]]:
    """Changes that save memory on the same devices: shorter examples, CPU offload or fewer trained weights."""
    shortest = max(_SHORTEST_SUGGESTED, job.training.max_length // 16)
    length = job.training.max_length // 2
    while length >= shortest:
        yield f"data.max_length: {length}", _with_key(job.spec, "data", "max_length", length)
        length //= 2
    if job.cluster.device_type == "cuda" and not job.spec.sharding.cpu_offload:
        yield "sharding.cpu_offload: true", _with_key(job.spec, "sharding", "cpu_offload", True)
    if is_full_fine_tuning(job.spec):
        for adapter in (Lora(), QLora(scheme="qlora")):
            yield f"adapter: {{scheme: {adapter.scheme}}}", Spec(**job.spec.fields_except("adapter"), adapter=adapter)


def _needing(option: Option) -> str:
    return f"needs {gib(option.estimator.memory(option.settings).needed_bytes)}"


def _remedy(job: Job, resolve: Resolve) -> str:
    changes = list(_with_auto_settings(job.spec))
    for change, spec in changes:
        if change and (found := _fit_of_spec(spec, resolve)):
            return f"set {change}; the job then {_needing(found)} at the least"
    all_auto, auto_spec = changes[-1]
    also = f", with {all_auto}" if all_auto else ""
    if job.spec.parallel != "auto":
        for suffix, spec in {"": job.spec, also: auto_spec}.items():
            if found := _fit_of_spec(with_parallel(spec, "auto"), resolve):
                return (
                    f"set parallel: {degrees_of(found.parallel)}{suffix}; the job then {_needing(found)} at the least"
                )
    ways = []
    if cluster := fewest_devices(replace(job, spec=auto_spec), resolve):
        auto_mesh = " and parallel: auto" if job.spec.parallel != "auto" else ""
        ways.append(f"cluster.nodes: {cluster.nodes}{auto_mesh}{also}")
    for change, spec in _compromises(job):
        if _fit_of_spec(spec, resolve):
            ways.append(change)
            break
    if ways:
        return f"it fits with {', or on these devices with '.join(ways)}"
    return "no one change is enough: shard over more devices, and use larger ones, shorter examples or an adapter"


def fit_diagnostics(job: Job, memory: Memory, resolve: Resolve) -> Iterator[Diagnostic]:
    cluster = job.cluster
    if cluster.host_memory_bytes is not None and memory.host.peak_bytes > cluster.host_memory_bytes:
        message = f"a node needs {gib(memory.host.peak_bytes)} of host memory, and has {gib(cluster.host_memory_bytes)}"
        hint = "use more nodes, or turn sharding.cpu_offload off" if memory.host.offload_bytes else "use larger nodes"
        yield codes.HOST_DOES_NOT_FIT.at("cluster.host_memory_gib", message, hint)
    if cluster.memory_bytes is None or max(memory.peak_bytes, memory.export_peak_bytes) <= room_for_tensors(cluster):
        return
    when = memory.at_peak.when if memory.peak_bytes >= memory.export_peak_bytes else "the export"
    tensors = f"{gib(memory.needed_bytes - memory.headroom_bytes)} of tensors in {when}"
    message = (
        f"each device needs {gib(memory.needed_bytes)} ({tensors}, {gib(memory.headroom_bytes)} of headroom), "
        f"and {cluster.device} has {gib(cluster.memory_bytes)}"
    )
    state = memory.parameter_bytes + memory.gradient_bytes + memory.optimizer_bytes
    code = codes.DOES_NOT_FIT if memory.traced or state > cluster.memory_bytes else codes.MAY_NOT_FIT
    yield code.at("cluster", message, _remedy(job, resolve))
