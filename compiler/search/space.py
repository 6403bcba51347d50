"""The meshes and settings that a spec leaves open."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from shardplan.compiler.job import Job, Settings, examples_per_rank
from shardplan.compiler.parallel.experts import resolve_experts
from shardplan.compiler.parallel.mesh import divisors
from shardplan.compiler.parallel.tensor import TensorPlan, resolve_tensor_plan
from shardplan.schemas.mesh import FSDP_AXES, Mesh, Parallel
from shardplan.schemas.spec import Cluster, Spec

# Past this many tokens at once, a device's matmuls get no faster.
_FAST_TOKENS = {"cpu": 2048, "cuda": 16384}


def with_parallel(spec: Spec, parallel: Parallel | Literal["auto"]) -> Spec:
    return Spec(**spec.fields_except("parallel"), parallel=parallel)


def with_cluster(spec: Spec, cluster: Cluster) -> Spec:
    return Spec(**spec.fields_except("cluster"), cluster=cluster)


def _tensor_plans(job: Job) -> Iterator[tuple[int, TensorPlan]]:
    """Every layer waits for the tensor axis, so it stays inside a node."""
    for degree in divisors(job.cluster.devices_per_node):
        plan = resolve_tensor_plan(with_parallel(job.spec, Parallel(tensor=degree)), job.placing.graph).value_or(None)
        if plan is not None:
            yield degree, plan.through_adapters(job.placing.network)


def _expert_splits(job: Job) -> Iterator[tuple[int, frozenset[str]]]:
    for degree in divisors(job.spec.cluster.devices):
        spec = with_parallel(job.spec, Parallel(shard=degree, expert=degree))
        if (names := resolve_experts(spec, job.placing.graph).value_or(None)) is not None:
            yield degree, frozenset(names)


def meshes(job: Job, replicas: bool = True) -> Iterator[tuple[Parallel, Job]]:
    """Each with the job as that mesh resolves it."""
    if isinstance(job.spec.parallel, Parallel):
        yield job.spec.parallel, job
        return
    devices, splits = job.spec.cluster.devices, list(_expert_splits(job))
    for tensor, plan in _tensor_plans(job):
        for expert, experts in splits:
            placed = replace(job, placing=replace(job.placing, tensor=plan, experts=experts))
            for shard in divisors(devices // tensor) if replicas else [devices // tensor]:
                parallel = Parallel(replicate=devices // tensor // shard, shard=shard, tensor=tensor, expert=expert)
                if parallel.expert_span % expert == 0:
                    yield parallel, placed


def token_budgets(job: Job, mesh: Mesh) -> list[int]:
    """Largest first. Each is a whole number of full-length examples."""
    if job.spec.train.micro_batch_tokens != "auto":
        return [job.spec.train.micro_batch_tokens]
    length, share = job.training.max_length, examples_per_rank(job, mesh)
    if job.forward.batching == "single" or job.training.router_loss:
        return [length]
    examples = [min(max(_FAST_TOKENS[job.cluster.device_type] // length, 1), share)]
    while examples[-1] > 1:
        examples.append(-(-examples[-1] // 2))
    # The fewest examples that need no more micro-batches.
    return [length * count for count in dict.fromkeys(-(-share // -(-share // most)) for most in examples)]


def _options(asked: bool | Literal["auto"] | None, is_open: bool, helps: bool) -> tuple[bool, ...]:
    if isinstance(asked, bool):
        return (asked,)
    return (False, True) if helps and (is_open or asked == "auto") else (False,)


def settings_to_try(job: Job, parallel: Parallel) -> Iterator[Settings]:
    """Without checkpointing. A mesh that the user wrote is sharded as the model declares, unless they say more."""
    sharding, mesh = job.spec.sharding, Mesh.of(parallel)
    is_open = job.spec.parallel == "auto" and not sharding.units
    is_sharded = any(axis in FSDP_AXES for axis in mesh.used_axes)
    for budget in token_budgets(job, mesh):
        accumulates = budget < examples_per_rank(job, mesh) * job.training.max_length or bool(job.training.router_loss)
        for defer in _options(job.placing.can_defer and sharding.defer_reduction, is_open, is_sharded and accumulates):
            if defer and sharding.keep_gathered is False and sharding.defer_reduction is not True:
                continue
            for keep in (True,) if defer else _options(sharding.keep_gathered, is_open, is_sharded):
                yield Settings(budget, keep_gathered=keep, defer_reduction=defer)
