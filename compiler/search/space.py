"""The meshes and settings that a spec leaves open."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from shardplan.compiler.job import Job, Settings, examples_per_rank
from shardplan.compiler.parallel.experts import resolve_experts
from shardplan.compiler.parallel.mesh import divisors
from shardplan.compiler.parallel.sequence import with_sequence_split
from shardplan.compiler.parallel.tensor import TensorPlan, resolve_tensor_plan
from shardplan.schemas.arithmetic import ceil_div
from shardplan.schemas.mesh import Mesh, Parallel
from shardplan.schemas.spec import Cluster, Spec

# Past this many tokens at once, a device's matmuls get no faster.
_FAST_TOKENS = {"cpu": 2048, "cuda": 16384}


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


def meshes(job: Job, replicas: bool = True) -> Iterator[tuple[Parallel, Job]]:
    """Each possible mesh, with the job resolved for it. Without `replicas`, DDP and HSDP are left out."""
    if isinstance(job.spec.parallel, Parallel):
        yield job.spec.parallel, job
        return
    expert_splits = list(_expert_splits(job))
    for tensor, plan in _tensor_plans(job):
        data_ranks = job.spec.cluster.devices // tensor
        shard_degrees = divisors(data_ranks) if replicas else [data_ranks]
        for expert, experts in expert_splits:
            placed = replace(job, placing=replace(job.placing, tensor=plan, experts=experts))
            for shard in shard_degrees:
                parallel = Parallel(replicate=data_ranks // shard, shard=shard, tensor=tensor, expert=expert)
                if parallel.expert_span % expert == 0:
                    yield parallel, placed


def token_budgets(job: Job, mesh: Mesh) -> list[int]:
    """The micro-batch sizes to try, largest first. The last is one full-length example."""
    if job.spec.train.micro_batch_tokens != "auto":
        return [job.spec.train.micro_batch_tokens]
    length = job.training.max_length
    if job.forward.batching == "single" or job.training.router_loss:
        return [length]
    local_examples = examples_per_rank(job, mesh)
    fast_examples = max(_FAST_TOKENS[job.cluster.device_type] // length, 1)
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
    local_tokens = examples_per_rank(job, mesh) * job.training.max_length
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
