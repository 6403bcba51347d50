"""The whole compiler, in order."""

from returns.result import Failure, Result, Success

from shardplan.compiler.adapters import attach_adapters
from shardplan.compiler.adapters.combinations import unadapted_experts, unevenly_split
from shardplan.compiler.assemble import assemble
from shardplan.compiler.job import Job
from shardplan.compiler.parallel.experts import resolve_experts
from shardplan.compiler.parallel.fsdp_rules import resolve_unit_rules
from shardplan.compiler.parallel.mesh import mesh_errors, node_crossings
from shardplan.compiler.parallel.placement import PlacementInputs, fits_one_reduction
from shardplan.compiler.parallel.shard_dims import resolve_shard_dims, uneven_shards
from shardplan.compiler.parallel.tensor import left_replicated, resolve_tensor_plan
from shardplan.compiler.passes.cluster import resolve_cluster
from shardplan.compiler.passes.kernels import choose_forward
from shardplan.compiler.passes.model import model_advice, resolve_model
from shardplan.compiler.passes.objective import denoising_forward
from shardplan.compiler.passes.training import length_advice, resolve_training
from shardplan.compiler.results import Checked, errors_of, unless
from shardplan.compiler.search.choices import choose_layout
from shardplan.compiler.search.remedies import Resolve, fit_diagnostics
from shardplan.schemas.diagnostic import Diagnostics, has_errors
from shardplan.schemas.graph import ModelLock
from shardplan.schemas.plan import Plan
from shardplan.schemas.spec import Spec


def cluster_errors(spec: Spec) -> Diagnostics:
    """What can be known even if the model cannot be found."""
    return errors_of(resolve_cluster(spec.cluster)) + tuple(mesh_errors(spec))


def resolve_job(spec: Spec, lock: ModelLock, spec_folder: str = ".") -> Checked[Job]:
    graph = lock.graph

    # These passes are independent, so all run and all of their errors are reported.
    model = resolve_model(spec.model, lock, spec_folder)
    network = attach_adapters(spec, graph)
    rules = resolve_unit_rules(spec.sharding, graph)
    tensor = resolve_tensor_plan(spec, graph)
    experts = resolve_experts(spec, graph)
    dims = resolve_shard_dims(spec.sharding, graph)
    maths = resolve_training(spec, graph)
    if errors := cluster_errors(spec) + errors_of(model, network, rules, tensor, experts, dims, maths):
        return Failure(errors)

    cluster, training = resolve_cluster(spec.cluster).unwrap(), maths.unwrap()
    placing = PlacementInputs(
        graph=graph,
        network=network.unwrap(),
        rules=rules.unwrap(),
        tensor=tensor.unwrap().through_adapters(network.unwrap()),
        experts=frozenset(experts.unwrap()),
        shard_dims=dims.unwrap(),
        precision=spec.precision,
        cpu_offload=spec.sharding.cpu_offload,
        fits_one_reduction=fits_one_reduction(spec, graph, network.unwrap()),
    )
    step = denoising_forward(spec, graph) or choose_forward(graph, placing.network, training, cluster, spec.precision)
    return unless(
        unevenly_split(placing.network, placing.tensor), Job(spec, model.unwrap(), cluster, placing, training, step)
    )


def resolver(lock: ModelLock) -> Resolve:
    """For trying other specs on the same model."""
    return lambda spec: resolve_job(spec, lock).value_or(None)


def _plan_job(job: Job, lock: ModelLock, spec_folder: str, notes: Diagnostics) -> Checked[Plan]:
    choice = choose_layout(job, resolver(lock))
    spec, graph, placing = job.spec, lock.graph, choice.job.placing
    found = (
        *uneven_shards(choice.layout),
        *fit_diagnostics(job, choice.memory, resolver(lock)),
        *model_advice(spec.model, lock),
        *placing.network.notes,
        *unadapted_experts(placing.network, graph),
        *(left_replicated(choice.layout, graph) if spec.parallel != "auto" else ()),
        *(node_crossings(spec.cluster, choice.layout.mesh) if spec.parallel != "auto" else ()),
        *length_advice(job.training, graph),
        *job.step.notes,
        *notes,
    )
    if has_errors(found):
        return Failure(found)
    return Success(assemble(choice, lock, spec_folder, found))


def compile_plan(
    spec: Spec, lock: ModelLock, spec_folder: str = ".", notes: Diagnostics = ()
) -> Result[Plan, Diagnostics]:
    """`spec_folder` is the way from the plan's folder to the spec's, where relative paths start.
    `notes` come from reading the spec, and are kept in the plan.

    This is the training half. `compile_spec` adds the `serving` section, which is read from other files.
    """
    return resolve_job(spec, lock, spec_folder).bind(lambda job: _plan_job(job, lock, spec_folder, notes))
