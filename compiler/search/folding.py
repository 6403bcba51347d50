"""Keeps one block of each kind, so that trying a mesh costs the same for any depth."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

from shardplan.compiler.job import Job
from shardplan.compiler.network import called_blocks
from shardplan.schemas.graph import ModelGraph
from shardplan.schemas.names import enclosing, generalize
from shardplan.schemas.optimizers import state_bytes
from shardplan.schemas.plan.packing import PACKED_DTYPE
from shardplan.schemas.precision import DTYPE_BYTES


@dataclass(frozen=True)
class Folded:
    job: Job
    representatives: Mapping[str, str]
    """For each block, the first block that is identical to it."""
    state_bytes: int
    """A lower bound on the bytes of weights, gradients and optimizer state over all devices, on any mesh."""


def _representatives(job: Job) -> dict[str, str]:
    graph, sharding = job.placing.graph, job.spec.sharding
    blocks = dict.fromkeys(called_blocks(graph))
    rules = (*sharding.units, *sharding.tensor, *sharding.expert, *sharding.dims, *graph.declared.tensor)
    patterns = [rule.pattern for rule in rules] + list(sharding.ignore)
    if any(generalize(pattern) != pattern for pattern in patterns):
        return {block: block for block in blocks}  # a rule singles out a layer
    kinds = dict(zip(graph.blocks, graph.activations.kinds, strict=True)) if graph.activations else {}
    features: dict[str, list[Hashable]] = defaultdict(list)
    for weight in job.placing.network.weights:
        if block := enclosing(weight.name, blocks):
            features[block].append((weight.name.removeprefix(block), weight.shape, weight.trainable, weight.aliases))
        for alias in weight.aliases:
            features[enclosing(alias, blocks) or ""].append(alias)
    first_with: dict[Hashable, str] = {}
    representatives = {}
    for block in blocks:
        signature = (generalize(block), kinds.get(block), *features[block])
        representatives[block] = first_with.setdefault(signature, block)
    return representatives


def _state_bytes(job: Job) -> int:
    if job.placing.cpu_offload:
        return 0
    weights, dtypes = job.placing.network.weights, job.dtypes
    trained = [weight for weight in weights if weight.trainable]
    frozen_bytes = sum(
        weight.elements * DTYPE_BYTES[PACKED_DTYPE if weight.unpacked else dtypes.compute]
        for weight in weights
        if not weight.trainable
    )
    with_gradients = 2 * sum(weight.elements for weight in trained) * DTYPE_BYTES[dtypes.storage]
    # AdamW, which some of the weights may take, keeps no less than the job's own optimizer.
    optimizer = state_bytes(job.training.optimizer, dtypes.storage, sum(weight.elements for weight in trained))
    return frozen_bytes + with_gradients + optimizer


def fold(job: Job) -> Folded:
    placing = job.placing
    representatives = _representatives(job)
    dropped = representatives.keys() - set(representatives.values())

    def remains(name: str) -> bool:
        return enclosing(name, dropped) is None

    # `blocks` stays whole, because the traces are listed by it.
    graph = ModelGraph(
        **placing.graph.fields_except("modules", "parameters"),
        modules=tuple(each for each in placing.graph.modules if remains(each.name)),
        parameters=tuple(each for each in placing.graph.parameters if remains(each.name)),
    )
    network = replace(placing.network, weights=tuple(each for each in placing.network.weights if remains(each.name)))
    tensor = replace(
        placing.tensor, styles={name: each for name, each in placing.tensor.styles.items() if remains(name)}
    )
    strategies = {name: each for name, each in placing.rules.strategies.items() if remains(name)}
    folded = replace(
        placing,
        graph=graph,
        network=network,
        rules=replace(placing.rules, strategies=strategies),
        tensor=tensor,
        experts=frozenset(filter(remains, placing.experts)),
    )
    return Folded(replace(job, placing=folded), representatives, _state_bytes(job))
