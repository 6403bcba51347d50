"""Fills in what the spec left to the compiler: the mesh, the micro-batch and activation checkpointing."""

from collections.abc import Iterator
from dataclasses import dataclass

from shardplan.compiler.memory import estimate_memory
from shardplan.compiler.mesh import divisors, mesh_of
from shardplan.compiler.network import is_called
from shardplan.compiler.placement import Placing, lay_out
from shardplan.compiler.wording import gib
from shardplan.schemas.base import DATA_AXES, GIB
from shardplan.schemas.layout import Layout, Mesh
from shardplan.schemas.plan import Decision, Forward, Memory, PlannedCluster, Training
from shardplan.schemas.spec import Parallel, Spec

# Enough tokens at once to keep the device's matmuls busy.
_FAST_TOKENS = {"cpu": 2048, "cuda": 8192}
# Left for the allocator and for communication buffers.
_HEADROOM = 0.15
_ASSUMED_CPU_MEMORY = 8 * GIB


@dataclass(frozen=True)
class Choice:
    layout: Layout
    micro_batch_tokens: int
    memory: Memory
    decisions: tuple[Decision, ...] = ()


def _meshes(spec: Spec) -> list[Mesh]:
    """Least traffic first: replicate all, shard inside each node, shard over all."""
    if isinstance(spec.parallel, Parallel):
        return [mesh_of(spec.parallel)]
    devices = spec.cluster.devices
    shards = sorted({1, spec.cluster.devices_per_node, devices} & set(divisors(devices)))
    return [mesh_of(Parallel(replicate=devices // shard, shard=shard)) for shard in shards]


def _token_budgets(spec: Spec, mesh: Mesh, training: Training, cluster: PlannedCluster) -> list[int]:
    if spec.train.micro_batch_tokens != "auto":
        return [spec.train.micro_batch_tokens]
    whole_share = -(-training.batch_size // mesh.size(*DATA_AXES)) * training.max_length
    fast = min(max(_FAST_TOKENS[cluster.device_type], training.max_length), whole_share)
    return sorted({fast, training.max_length}, reverse=True)


def _largest_micro_batch(budget: int, mesh: Mesh, training: Training, forward: Forward) -> int:
    if training.router_loss:  # its batch must be in memory at once
        return -(-training.router_loss.batch_size // mesh.size(*DATA_AXES)) * training.max_length
    return training.max_length if forward.batching == "single" else max(budget, training.max_length)


def _candidates(
    spec: Spec, placing: Placing, training: Training, forward: Forward, cluster: PlannedCluster
) -> Iterator[Choice]:
    """From the fastest to the smallest."""
    graph, wanted = placing.graph, spec.train.activation_checkpointing
    blocks = tuple(block for block in graph.blocks if is_called(block, graph))
    layouts: dict[Mesh, Layout] = {}
    for recompute in (False, True) if wanted == "auto" else (wanted,):
        for mesh in _meshes(spec):
            if mesh not in layouts:
                layouts[mesh] = lay_out(placing, mesh)
            layout = layouts[mesh].model_copy(update={"checkpointed": blocks if recompute else ()})
            for budget in _token_budgets(spec, mesh, training, cluster):
                tokens = _largest_micro_batch(budget, mesh, training, forward)
                yield Choice(layout, budget, estimate_memory(graph, layout, forward, training, tokens, spec.precision))


def _decisions(spec: Spec, choice: Choice, reason: str) -> Iterator[Decision]:
    mesh = choice.layout.mesh
    if spec.parallel == "auto":
        yield Decision(subject="parallel", choice=f"replicate {mesh.replicate} x shard {mesh.shard}", reason=reason)
    if spec.train.activation_checkpointing == "auto":
        recomputes = "on" if choice.layout.checkpointed else "off"
        yield Decision(subject="activation_checkpointing", choice=recomputes, reason=reason)
    if spec.train.micro_batch_tokens == "auto":
        yield Decision(subject="micro_batch_tokens", choice=str(choice.micro_batch_tokens), reason=reason)


def choose_layout(
    spec: Spec, placing: Placing, training: Training, forward: Forward, cluster: PlannedCluster
) -> Choice:
    room = int((cluster.memory_bytes or _ASSUMED_CPU_MEMORY) * (1 - _HEADROOM))
    too_large: list[Choice] = []
    for choice in _candidates(spec, placing, training, forward, cluster):
        if choice.memory.peak_bytes <= room:
            reason = f"the fastest choice that stays under {gib(room)} a device"
            break
        too_large.append(choice)
    else:
        choice = min(too_large, key=lambda each: each.memory.peak_bytes)
        reason = f"the smallest choice, since none stays under {gib(room)} a device"
    return Choice(choice.layout, choice.micro_batch_tokens, choice.memory, tuple(_decisions(spec, choice, reason)))
