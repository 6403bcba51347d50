"""The smallest change that makes a job fit the memory of its devices and its hosts."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

from shardplan.compiler.adapters import is_full_fine_tuning
from shardplan.compiler.hints.changes import Change, applied, mesh_change, written
from shardplan.compiler.job import Job, Resolve
from shardplan.compiler.search.fitting import GPUS_IN_A_FULL_NODE, fewest_devices, fit_of
from shardplan.compiler.wording import gib
from shardplan.schemas.base import GIB
from shardplan.schemas.optimizers import AdamW
from shardplan.schemas.plan import host_bytes_of
from shardplan.schemas.spec import Spec
from shardplan.schemas.spec.adapters import Lora, QLora

_SHORTEST_SUGGESTED = 128
_MOST_HALVINGS = 4
_MOST_HOST_GIB = 2**20


def _auto_settings(spec: Spec) -> Change:
    """Leaves to the compiler each fixed setting that costs memory."""
    train, sharding = spec.train, spec.sharding
    costs_memory = {
        "sharding.defer_reduction": sharding.defer_reduction is True,
        "sharding.keep_gathered": sharding.keep_gathered is True,
        "sharding.sequence_parallel": sharding.sequence_parallel is False and spec.degrees.tensor > 1,
        "train.micro_batch_tokens": train.micro_batch_tokens != "auto",
        "train.activation_checkpointing": train.activation_checkpointing in (False, "selective"),
        "train.activation_offload": train.activation_offload is False and spec.cluster.device != "cpu",
    }
    stages = {"sharding.pipeline_stages": None} if sharding.pipeline_stages else {}
    return {**stages, **{key: "auto" for key, costs in costs_memory.items() if costs}}


def _left_to_compiler(spec: Spec) -> Change:
    mesh = {} if spec.parallel == "auto" else {"parallel": "auto"}
    return {**mesh, **_auto_settings(spec)}


def _on_same_devices(job: Job, resolve: Resolve) -> Iterator[Change]:
    """Changes that leave the result alone: other settings, then another mesh, then both."""
    spec = job.spec
    settings = _auto_settings(spec)
    yield from ({key: value} for key, value in settings.items())
    if len(settings) > 1:
        yield settings
    if spec.parallel != "auto":
        for also in ({}, settings) if settings else ({},):
            if found := fit_of(applied({"parallel": "auto", **also}, spec), resolve):
                yield {**mesh_change(found.parallel), **also}
    if spec.train.activation_offload is True:
        yield {"train.activation_offload": "auto"}
    if spec.sharding.cpu_offload and job.cluster.device_type == "cuda":
        yield {"sharding.cpu_offload": False}
        if automatic := _left_to_compiler(spec):
            yield {"sharding.cpu_offload": False, **automatic}


def _more_devices(job: Job, resolve: Resolve) -> Iterator[Change]:
    """More GPUs in each node come before more nodes."""
    cluster, automatic = job.cluster, _left_to_compiler(job.spec)
    if cluster.device_type == "cuda":
        for count in range(cluster.devices_per_node + 1, GPUS_IN_A_FULL_NODE + 1):
            yield {"cluster.devices_per_node": count, **automatic}
    if fewest := fewest_devices(replace(job, spec=applied(automatic, job.spec)), resolve):
        keys = (key for key in ("nodes", "devices_per_node") if getattr(fewest, key) != getattr(cluster, key))
        yield {f"cluster.{key}": getattr(fewest, key) for key in keys} | dict(automatic)


def _halves(size: int, smallest: int) -> list[int]:
    halves = (size >> times for times in range(1, _MOST_HALVINGS + 1))
    return [half for half in halves if half >= smallest]


def _compromises(job: Job) -> Iterator[Change]:
    """Changes that cost something: a smaller batch for the router, shorter examples, CPU offload or an adapter."""
    spec, training = job.spec, job.training
    if router := training.router_loss:
        balanced = router.batch_size or training.step_tokens // training.example_tokens
        yield from ({"train.router_loss.batch_size": size} for size in _halves(balanced, 1))
    for length in _halves(training.max_length, _SHORTEST_SUGGESTED):
        # A data section is not valid without a path.
        yield {"data.max_length": length} if spec.data else {"data": {"path": "train.jsonl", "max_length": length}}
    if job.cluster.device_type == "cuda" and not spec.sharding.cpu_offload:
        yield {"sharding.cpu_offload": True}
    if is_full_fine_tuning(spec):
        yield from ({"adapter": {"scheme": scheme}} for scheme in ("lora", "qlora"))


def _fewer_bits(job: Job) -> Iterator[Change]:
    """Changes that round the optimizer's state or the weights. The compiler never makes them itself."""
    optimizer = job.spec.train.optimizer
    changes: list[Change] = []
    if isinstance(optimizer, AdamW):
        changes.append({"train.optimizer.name": "adamw_8bit"})
    if optimizer.master_weights and job.dtypes.compute == "bf16":
        changes.append({"train.optimizer.master_weights": False})
    if is_full_fine_tuning(job.spec):
        yield from changes
        if len(changes) > 1:
            yield {**changes[0], **changes[1]}
    for path, adapter in job.spec.adapters:
        if isinstance(adapter, Lora):
            yield {f"{path}.scheme": "qlora"}
        elif isinstance(adapter, QLora):
            smallest = {"quantize": "all", "quantize_experts": True, "bits": 4}
            if change := {f"{path}.{key}": each for key, each in smallest.items() if getattr(adapter, key) != each}:
                yield change


def _with_auto(changes: Iterable[Change], spec: Spec) -> Iterator[Change]:
    changes = list(changes)
    yield from changes
    if automatic := _left_to_compiler(spec):
        yield from ({**change, **automatic} for change in changes)


def _first_that_fits(changes: Iterable[Change], spec: Spec, resolve: Resolve) -> str | None:
    """The change, with the memory that `check` will report once it is made."""
    for change in changes:
        if option := fit_of(applied(change, spec), resolve):
            memory, cluster = option.memory(), option.job.cluster
            needs = f"{gib(memory.needed_bytes)} a device"
            if memory.host.offload_bytes or memory.host.activation_bytes or cluster.host_memory_bytes is not None:
                needs += f", {gib(host_bytes_of(memory, cluster))} of host memory a node"
            return f"{written(change)} ({needs})"
    return None


def _host_of(size: int) -> Change:
    return {"cluster.host_memory_gib": min(math.ceil(size / GIB), _MOST_HOST_GIB)}


def _larger_hosts(job: Job, host_bytes: int, resolve: Resolve) -> Iterator[Change]:
    """More host memory, alone or with the devices that the job also lacks."""
    if job.cluster.host_memory_bytes is None or host_bytes <= job.cluster.host_memory_bytes:
        return
    yield _host_of(host_bytes)
    if unlimited := resolve(applied(_host_of(_MOST_HOST_GIB * GIB), job.spec)):
        for change in chain(_on_same_devices(unlimited, resolve), _more_devices(unlimited, resolve)):
            if option := fit_of(applied(change, unlimited.spec), resolve):
                needed = host_bytes_of(option.memory(), option.job.cluster)
                if needed > job.cluster.host_memory_bytes:
                    yield {**change, **_host_of(needed)}
                return


def memory_hint(job: Job, host_bytes: int, resolve: Resolve) -> str:
    """`host_bytes` is what a node needs for the job as it stands."""
    spec = job.spec
    if harmless := _first_that_fits(_on_same_devices(job, resolve), spec, resolve):
        return f"it fits with {harmless}"
    kinds = {
        "with": _more_devices(job, resolve),
        "on these devices with": _with_auto(_compromises(job), spec),
        "in fewer bits with": _with_auto(_fewer_bits(job), spec),
        "on larger nodes with": _larger_hosts(job, host_bytes, resolve),
    }
    found = {words: _first_that_fits(changes, spec, resolve) for words, changes in kinds.items()}
    if ways := [f"{words} {way}" for words, way in found.items() if way]:
        return f"it fits {', or '.join(ways)}"
    return "no one change is enough: shard over more devices, and use more memory, shorter examples or an adapter"
