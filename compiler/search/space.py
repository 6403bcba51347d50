"""The meshes and settings that a spec leaves open."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Literal, NamedTuple

from shardplan.compiler.job import Job, Settings, examples_per_rank
from shardplan.compiler.parallel.context import context_errors
from shardplan.compiler.parallel.experts import resolve_experts
from shardplan.compiler.parallel.mesh import divisors
from shardplan.compiler.parallel.pipeline import pipeline_errors
from shardplan.compiler.parallel.sequence import with_sequence_split
from shardplan.compiler.parallel.tensor import TensorPlan, resolve_tensor_plan
from shardplan.compiler.passes.attention import text_attention
from shardplan.schemas.arithmetic import ceil_div
from shardplan.schemas.mesh import Mesh, Parallel
from shardplan.schemas.spec import Cluster, Spec

# Past this many tokens at once, a device's matmuls get no faster.
_FAST_TOKENS = {"cpu": 2048, "cuda": 16384}
# Context parallelism is tried only where it leaves a rank this many tokens of one example.
_FEWEST_SHARED_TOKENS = {"cpu": 256, "cuda": 2048}
_STAGES_PER_RANK = {"auto": (1, 2, 4), "1f1b": (1,), "interleaved": (2, 4)}


def with_parallel(spec: Spec, parallel: Parallel | Literal["auto"]) -> Spec:
    return Spec(**spec.fields_except("parallel"), parallel=parallel)


def with_cluster(spec: Spec, cluster: Cluster) -> Spec:
    return Spec(**spec.fields_except("cluster"), cluster=cluster)


def _tensor_plans(job: Job) -> Iterator[tuple[int, TensorPlan]]:
    """Tensor parallelism communicates in every layer, so only degrees that stay inside a node are tried."""
    for degree in divisors(job.cluster.devices_per_node):
        plan = resolve_tensor_plan(with_parallel(job.spec, Parallel(tensor=degree)), job.placing.graph).value_or(None)
        if plan is not None:
            graph, network = job.placing.graph, job.placing.network
            yield degree, with_sequence_split(plan.through_adapters(network), job.spec, graph, network)


def _expert_splits(job: Job) -> Iterator[tuple[int, frozenset[str]]]:
    for degree in divisors(job.spec.cluster.devices):
        spec = with_parallel(job.spec, Parallel(shard=degree, expert=degree))
        if (names := resolve_experts(spec, job.placing.graph).value_or(None)) is not None:
            yield degree, frozenset(names)


class LayerSplit(NamedTuple):
    """The tensor and expert degrees, with the job resolved for them. The passes read no other degree."""

    tensor: int
    expert: int
    job: Job


def layer_splits(job: Job) -> list[LayerSplit]:
    if isinstance(job.spec.parallel, Parallel):
        return [LayerSplit(job.spec.parallel.tensor, job.spec.parallel.expert, job)]
    expert_splits = list(_expert_splits(job))
    return [
        LayerSplit(tensor, expert, replace(job, placing=replace(job.placing, tensor=plan, experts=experts)))
        for tensor, plan in _tensor_plans(job)
        for expert, experts in expert_splits
    ]


def is_wider(parallel: Parallel) -> bool:
    """The search calls a mesh with context or pipeline parallelism wider, and one without usual."""
    return parallel.context > 1 or parallel.pipeline > 1


def usual_meshes(split: LayerSplit, replicas: bool) -> Iterator[Parallel]:
    """Or the one that the spec gives, of any kind. Without `replicas`, DDP and HSDP are left out."""
    tensor, expert, job = split
    if isinstance(job.spec.parallel, Parallel):
        yield job.spec.parallel
        return
    data_ranks = job.spec.cluster.devices // tensor
    for shard in divisors(data_ranks) if replicas else [data_ranks]:
        if shard * tensor % expert == 0:
            yield Parallel(replicate=data_ranks // shard, shard=shard, tensor=tensor, expert=expert)


def context_degrees(job: Job) -> list[int]:
    graph, longest = job.placing.graph, job.training.max_length
    most = longest // _FEWEST_SHARED_TOKENS[job.cluster.device_type]
    degrees = (degree for degree in divisors(job.cluster.devices) if degree == 1 or degree <= most)
    return [degree for degree in degrees if not any(context_errors(degree, graph, job.placing.network))]


def pipeline_degrees(job: Job) -> list[int]:
    placing, sharding = job.placing, job.spec.sharding
    degrees = divisors(job.cluster.devices)
    return [each for each in degrees if not any(pipeline_errors(each, sharding, placing.graph, placing.network))]


def wider_meshes(
    split: LayerSplit, contexts: Sequence[int], pipelines: Sequence[int], replicas: bool
) -> Iterator[Parallel]:
    """They shard over all of a stage's ranks, or over as few as fill a node."""
    tensor, expert, job = split
    heads = max((layer.heads for layer in text_attention(job.placing.graph)), default=job.cluster.devices)
    for pipeline, context in product(pipelines, contexts):
        data_ranks, left_over = divmod(job.cluster.devices, pipeline * context * tensor)
        if left_over or pipeline == context == 1 or (context > 1 and context * tensor > heads):
            continue
        legal = [shard for shard in divisors(data_ranks) if shard * context * tensor % expert == 0]
        filling = [shard for shard in legal if shard * context * tensor >= job.cluster.devices_per_node]
        for shard in dict.fromkeys(legal[-1:] + (filling[:1] if replicas else [])):
            replicate = data_ranks // shard
            yield Parallel(
                replicate=replicate, shard=shard, context=context, tensor=tensor, expert=expert, pipeline=pipeline
            )


def may_widen(job: Job) -> bool:
    """Whether `auto` considers context and pipeline. Only the built-in training loop can run them."""
    return job.spec.parallel == "auto" and job.spec.data is not None and not job.placing.graph.own_module


def stages_per_rank_to_try(job: Job, ranks: int, blocks: int) -> list[int]:
    sharding = job.spec.sharding
    if ranks == 1:
        return [1]
    if sharding.pipeline_stages:
        return [len(sharding.pipeline_stages) // ranks]
    return [stages for stages in _STAGES_PER_RANK[sharding.pipeline_schedule] if stages * ranks <= blocks]


def token_budgets(job: Job, mesh: Mesh) -> list[int]:
    """The micro-batch sizes to try, largest first. The last is one full-length example."""
    if job.spec.train.micro_batch_tokens != "auto":
        return [job.spec.train.micro_batch_tokens]
    length = job.training.example_tokens
    if job.forward.batching == "single" or job.training.router_loss:
        return [length]
    local_examples = examples_per_rank(job, mesh)
    fast_examples = max(_FAST_TOKENS[job.cluster.device_type] * mesh.context // length, 1)
    limits = [min(fast_examples, local_examples)]
    while limits[-1] > 1:
        limits.append(ceil_div(limits[-1], 2))
    budgets = []
    for limit in limits:
        # Spreading the examples evenly saves memory, and needs no more gradient accumulation steps.
        micro_batches = ceil_div(local_examples, limit)
        if job.training.batch_tokens:
            budgets.append(job.training.largest_share(mesh.data_ranks * micro_batches))
        else:
            budgets.append(length * ceil_div(local_examples, micro_batches))
    return list(dict.fromkeys((*budgets, length)))


def leaves_gathering_open(spec: Spec) -> bool:
    """Whether `keep_gathered` and `defer_reduction` default to auto: only if the spec fixes no mesh and no units."""
    return spec.parallel == "auto" and not spec.sharding.units


def _values_to_try(asked: bool | Literal["auto"] | None, is_open: bool, helps: bool) -> tuple[bool, ...]:
    if isinstance(asked, bool):
        return (asked,)
    return (False, True) if helps and (is_open or asked == "auto") else (False,)


def settings_to_try(job: Job, parallel: Parallel) -> Iterator[Settings]:
    """The settings that the spec allows on this mesh, all without activation checkpointing."""
    sharding = job.spec.sharding
    mesh = Mesh.of(parallel)
    is_open = leaves_gathering_open(job.spec)
    local_tokens = examples_per_rank(job, mesh) * job.training.example_tokens
    asked_to_defer = sharding.defer_reduction if job.placing.can_defer else False
    for budget in token_budgets(job, mesh):
        accumulates = budget < local_tokens or bool(job.training.router_loss)
        for defer in _values_to_try(asked_to_defer, is_open, helps=mesh.is_sharded and accumulates):
            # Deferring keeps the weights gathered. Only `defer_reduction: true` overrides `keep_gathered: false`.
            if defer and sharding.keep_gathered is False and sharding.defer_reduction is not True:
                continue
            keep_values = (True,) if defer else _values_to_try(sharding.keep_gathered, is_open, helps=mesh.is_sharded)
            for keep in keep_values:
                yield Settings(budget, keep_gathered=keep, defer_reduction=defer)
