"""What holds of the memory estimate of every plan."""

import math
from dataclasses import replace

from hypothesis import strategies as st
from returns.result import Failure

from shardplan.compiler.compile import resolve_job
from shardplan.compiler.job import Settings
from shardplan.compiler.memory.estimate import Estimator
from shardplan.compiler.memory.footprint import Footprints
from shardplan.compiler.memory.pipeline import PipelineMemory
from shardplan.schemas.mesh import Axis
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
    by_rank = [plan.layout.local_parameters({Axis.PIPELINE: rank}) for rank in range(plan.layout.mesh.pipeline)]
    on_device = state_of([each for each in by_rank[memory.pipeline_rank] if not (offloads and each.unit)], plan)
    on_host = [sum(state_of([each for each in local if offloads and each.unit], plan)) for local in by_rank]
    assert (memory.parameter_bytes, memory.gradient_bytes, memory.optimizer_bytes) == on_device
    offloaded, ranks = memory.host.offload_bytes, plan.cluster.devices_per_node
    # The node that needs most may be one with less state and more activations.
    assert offloaded in [ranks * size for size in (on_host if plan.layout.offloaded else [max(on_host)])]
    assert memory.peak_bytes >= sum(on_device)


def unfolded_estimator(job):
    """An estimator that sees every block and not one of each kind, and the settings, of the rank that needs most."""
    plan, layout = job.plan, job.plan.layout
    on_its_mesh = job.changed(parallel=layout.mesh.model_dump(exclude={"expert_shard"}))
    resolved = resolve_job(on_its_mesh.spec, job.lock).unwrap()
    if layout.pipeline:
        stages, rank = layout.pipeline.stages, plan.memory.pipeline_rank
        unfolded = PipelineMemory(resolved, Footprints(resolved, layout)).rank(list(map(len, stages)), rank)
        blocks = {block for stage in stages[rank :: layout.mesh.pipeline] for block in stage}
    else:
        unfolded, blocks = Estimator(resolved, Footprints(resolved, layout).whole), set(job.lock.graph.blocks)
    whole, selective, offloaded = (
        len(blocks.intersection(each))
        for each in (layout.checkpointed, layout.selectively_checkpointed, layout.offloaded)
    )
    chosen = {"keep_gathered": job.spec.sharding.keep_gathered, "defer_reduction": job.spec.sharding.defer_reduction}
    switches = {name: asked is True for name, asked in chosen.items()}
    switches |= {each.subject: each.choice == "on" for each in plan.decisions if each.subject in chosen}
    defers = switches["defer_reduction"] and resolved.placing.can_defer
    keeps = switches["keep_gathered"] or defers
    return unfolded, Settings(plan.micro_batch_tokens, whole, keeps, defers, selective, bool(offloaded))


@for_every_job
def test_folding_like_blocks_changes_no_estimate(job):
    estimator, settings = unfolded_estimator(job)
    of_other_ranks = ("pipeline_rank", "host") if job.plan.layout.pipeline else ()
    unfolded, planned = (each.fields_except(*of_other_ranks) for each in (estimator.memory(settings), job.plan.memory))
    assert unfolded == planned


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
