"""What holds of the memory estimate of every plan."""

import math
from dataclasses import replace

from hypothesis import strategies as st
from returns.result import Failure

from shardplan.compiler.compile import resolve_job
from shardplan.compiler.job import Settings
from shardplan.compiler.memory.estimate import Estimator
from shardplan.compiler.memory.footprint import footprint_of
from shardplan.schemas.optimizers import state_bytes
from shardplan.schemas.precision import DTYPE_BYTES
from tests.compiler.job_strategies import for_every_job, jobs
from tests.compiler.short_runs import for_all


def state_of(parameters, plan):
    """The bytes of the first rank's parts of these: weights, gradients and optimizer state."""
    mesh = plan.layout.mesh
    sizes = [(each, math.prod(map(len, each.box(mesh, mesh.coordinates(0))))) for each in parameters]
    trained = [(each, size) for each, size in sizes if each.trainable]
    rules = {
        name: group.updated_by(plan.training.optimizer) for group in plan.parameter_groups for name in group.parameters
    }
    weights = sum(size * DTYPE_BYTES[each.dtype] for each, size in sizes)
    gradients = sum(size * DTYPE_BYTES[each.dtype] for each, size in trained)
    return weights, gradients, sum(state_bytes(rules[each.name], each.dtype, size) for each, size in trained)


@for_every_job
def test_state_is_the_first_ranks_parts_on_its_device_or_its_host(job):
    plan, memory = job.plan, job.plan.memory
    offloads = plan.layout.cpu_offload and plan.cluster.device_type == "cuda"
    on_device = state_of([each for each in plan.layout.parameters if not (offloads and each.unit)], plan)
    on_host = state_of([each for each in plan.layout.parameters if offloads and each.unit], plan)
    assert (memory.parameter_bytes, memory.gradient_bytes, memory.optimizer_bytes) == on_device
    assert memory.host.offload_bytes == plan.cluster.devices_per_node * sum(on_host)
    assert memory.peak_bytes >= sum(on_device)


def unfolded_estimator(job):
    """An estimator that sees every block and not one of each kind, and the plan's settings."""
    plan, layout = job.plan, job.plan.layout
    on_its_mesh = job.changed(parallel=layout.mesh.model_dump(exclude={"expert_shard"}))
    resolved = resolve_job(on_its_mesh.spec, job.lock).unwrap()
    unfolded = Estimator(resolved, footprint_of(resolved, layout))
    chosen = {"keep_gathered": job.spec.sharding.keep_gathered, "defer_reduction": job.spec.sharding.defer_reduction}
    switches = {name: asked is True for name, asked in chosen.items()}
    switches |= {each.subject: each.choice == "on" for each in plan.decisions if each.subject in chosen}
    defers = switches["defer_reduction"] and resolved.placing.can_defer
    used = Settings(plan.micro_batch_tokens, len(layout.checkpointed), switches["keep_gathered"] or defers, defers)
    used = replace(
        used, selective_blocks=len(layout.selectively_checkpointed), offloads_activations=bool(layout.offloaded)
    )
    return unfolded, used


@for_every_job
def test_folding_like_blocks_changes_no_estimate(job):
    estimator, settings = unfolded_estimator(job)
    assert estimator.memory(settings) == job.plan.memory


@for_every_job
def test_the_bound_that_prunes_the_search_is_below_the_estimate(job):
    estimator, settings = unfolded_estimator(job)
    for keeps in (False, True):
        tried = replace(settings, keep_gathered=keeps or settings.defer_reduction)
        assert estimator.lower_bound(tried) <= estimator.tensor_bytes(tried)


@for_all(50, job=jobs(), share=st.sampled_from([0.95, 0.7, 0.3, 1.05]))
def test_a_plan_fits_its_device_unless_it_warns_that_a_guess_does_not(job, share):
    job = job.with_room_for(share)
    if isinstance(job.result, Failure):
        assert share < 1
        assert [found.code for found in job.result.failure() if found.severity == "error"] == ["does-not-fit"]
        return
    memory, available = job.plan.memory, job.plan.cluster.memory_bytes
    if any(found.code == "may-not-fit" for found in job.plan.diagnostics):
        assert share < 1
        assert not memory.traced
        assert memory.parameter_bytes + memory.gradient_bytes + memory.optimizer_bytes <= available
    else:
        assert memory.needed_bytes <= available
