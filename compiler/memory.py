"""Tensor bytes on the fullest rank. State is exact; activations are a rough estimate from layer widths."""

import math
from collections import Counter
from collections.abc import Iterator

from shardplan.compiler.wording import gib
from shardplan.schemas import codes
from shardplan.schemas.base import DTYPE_BYTES, Axis, DType
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.graph import Attention, Experts, Linear, ModelGraph
from shardplan.schemas.layout import Layout, Mesh, PlannedParameter, ShardedUnit
from shardplan.schemas.names import enclosing
from shardplan.schemas.plan import ChunkedLoss, Forward, Memory, PlannedCluster, Training
from shardplan.schemas.spec import Sgd

_FP32 = DTYPE_BYTES["fp32"]
# Besides each linear layer's input and output, a block keeps the results of norms and activations.
_SAVED_PER_LINEAR = 1.25


def _local_elements(parameter: PlannedParameter, mesh: Mesh, gathered: bool) -> int:
    shape = list(parameter.shape)
    for split in parameter.splits:
        degree = mesh.size(split.axis)
        piece = -(-shape[split.dim] // degree)
        shape[split.dim] = piece * degree if gathered and split.axis in (Axis.SHARD, Axis.EXPERT_SHARD) else piece
    return math.prod(shape)


def _gathered_bytes(layout: Layout) -> int:
    """Units that stay gathered, two that come and go, and the largest gradient being reduced."""
    weights: Counter[str | None] = Counter()
    gradients: Counter[str | None] = Counter()
    for parameter in (each for each in layout.parameters if each.unit):
        elements = _local_elements(parameter, layout.mesh, gathered=True)
        weights[parameter.unit] += elements * DTYPE_BYTES[parameter.compute_dtype]
        gradients[parameter.unit] += elements * (DTYPE_BYTES[parameter.compute_dtype] + _FP32) * parameter.trainable
    freed = {unit.name for unit in layout.units if isinstance(unit, ShardedUnit) and unit.reshard_after_forward}
    kept = sum(size for name, size in weights.items() if name not in freed)
    return kept + 2 * max((weights[name] for name in freed), default=0) + max(gradients.values(), default=0)


def _block_values_per_token(graph: ModelGraph, layout: Layout, scores_per_head: int) -> Counter[str | None]:
    blocks = set(graph.blocks)
    cut = {styled.name.removesuffix(".base_layer") for styled in layout.tensor_styles}
    experts = {module.name: module for module in graph.modules if isinstance(module, Experts)}
    values: Counter[str | None] = Counter()
    for module in graph.modules:
        if isinstance(module, Linear) and module.name != graph.head:
            narrow, wide = sorted((module.inputs, module.outputs))
            width = narrow + wide // (layout.mesh.tensor if module.name in cut else 1)
            values[enclosing(module.name, blocks)] += int(width * _SAVED_PER_LINEAR)
        elif isinstance(module, Attention):
            values[enclosing(module.name, blocks)] += module.heads * scores_per_head // layout.mesh.tensor
    for parameter in graph.parameters if experts else ():
        if len(parameter.shape) == 3 and (owner := enclosing(parameter.name, experts)):
            width = sum(parameter.shape[1:]) * experts[owner].per_token
            values[enclosing(owner, blocks)] += int(width * _SAVED_PER_LINEAR)
    return values


def _activation_bytes(
    graph: ModelGraph, layout: Layout, forward: Forward, training: Training, tokens: int, precision: DType
) -> int:
    # Eager attention keeps each token's scores and their fp32 softmax.
    values = _block_values_per_token(graph, layout, 4 * training.max_length if forward.attention == "eager" else 0)
    hidden = min((module.inputs for module in graph.modules if isinstance(module, Linear)), default=0)
    recomputed = set(layout.checkpointed)
    saved = sum(hidden if block in recomputed else size for block, size in values.items())
    per_token = saved + max((values[block] for block in recomputed), default=0)
    logit_rows = min(tokens, forward.loss.chunk_tokens) if isinstance(forward.loss, ChunkedLoss) else tokens
    return tokens * per_token * DTYPE_BYTES[precision] + logit_rows * graph.vocab_size * 3 * _FP32


def estimate_memory(
    graph: ModelGraph, layout: Layout, forward: Forward, training: Training, tokens: int, precision: DType
) -> Memory:
    """`tokens` is the size of the largest micro-batch."""
    on_device = [each for each in layout.parameters if not (layout.cpu_offload and each.unit)]
    sizes = [(each, _local_elements(each, layout.mesh, gathered=False)) for each in on_device]
    parameters = sum(elements * DTYPE_BYTES[each.dtype] for each, elements in sizes)
    gradients = sum(elements * _FP32 for each, elements in sizes if each.trainable)
    moments = (training.optimizer.momentum > 0) if isinstance(training.optimizer, Sgd) else 2
    gathered = _gathered_bytes(layout)
    activations = _activation_bytes(graph, layout, forward, training, tokens, precision)
    return Memory(
        parameter_bytes=parameters,
        gradient_bytes=gradients,
        optimizer_bytes=gradients * moments,
        gathered_bytes=gathered,
        activation_bytes=activations,
        peak_bytes=parameters + gradients * (1 + moments) + gathered + activations,
    )


def fit_diagnostics(memory: Memory, cluster: PlannedCluster) -> Iterator[Diagnostic]:
    if cluster.memory_bytes is None or memory.peak_bytes <= cluster.memory_bytes:
        return
    state = memory.parameter_bytes + memory.gradient_bytes + memory.optimizer_bytes
    limit = f"{cluster.device} has {gib(cluster.memory_bytes)}"
    if state > cluster.memory_bytes:
        message = f"weights, gradients and optimizer state take {gib(state)} on each device, and {limit}"
        hint = "shard over more devices, train an adapter, or set sharding.cpu_offload"
        yield codes.DOES_NOT_FIT.at("cluster", message, hint)
    else:
        message = f"the peak is about {gib(memory.peak_bytes)} on each device, and {limit}"
        yield codes.MAY_NOT_FIT.at("cluster", message, "lower data.max_length, or shard over more devices")
