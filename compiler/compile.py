"""The whole compiler, in order."""

from functools import partial

from returns.result import Failure, Result, Success

from shardplan.compiler.adapters import attach_adapters
from shardplan.compiler.adapters.combinations import unadapted_experts, unevenly_split
from shardplan.compiler.adapters.token_rows import attach_token_rows
from shardplan.compiler.assemble import assemble
from shardplan.compiler.hints.mesh import with_mesh_hints
from shardplan.compiler.ignored import ignored_settings
from shardplan.compiler.job import Job, Resolve
from shardplan.compiler.memory.fit import fit_diagnostics
from shardplan.compiler.network import Network
from shardplan.compiler.parallel.context import context_errors, uneven_heads
from shardplan.compiler.parallel.experts import resolve_experts
from shardplan.compiler.parallel.fsdp_rules import resolve_unit_rules
from shardplan.compiler.parallel.mesh import mesh_errors, node_crossings
from shardplan.compiler.parallel.pipeline import idle_pipeline, miscounted_stages, pipeline_errors
from shardplan.compiler.parallel.placement import PlacementInputs, fits_one_reduction
from shardplan.compiler.parallel.sequence import with_sequence_split
from shardplan.compiler.parallel.shard_dims import resolve_shard_dims, uneven_shards
from shardplan.compiler.parallel.tensor import left_replicated, resolve_tensor_plan
from shardplan.compiler.passes.cluster import resolve_cluster
from shardplan.compiler.passes.kernels import choose_kernels
from shardplan.compiler.passes.model import model_advice, model_errors
from shardplan.compiler.passes.objective import resolve_objective, unbatched_pairs
from shardplan.compiler.passes.optimizer import group_errors
from shardplan.compiler.passes.precision import fp8_errors, precision_advice, precision_errors
from shardplan.compiler.passes.tokenizer import (
    inspected_tokenizer,
    splits_conversations,
    tokenizer_errors,
    unread_options,
)
from shardplan.compiler.passes.training import length_advice, resolve_training, unbounded_padding
from shardplan.compiler.passes.vocabulary import extended_graph, vocabulary_errors, with_extended_origins
from shardplan.compiler.results import Checked, errors_of, unless
from shardplan.compiler.search.choices import choose_layout
from shardplan.schemas.diagnostic import Diagnostics, has_errors
from shardplan.schemas.graph import ModelGraph, ModelLock
from shardplan.schemas.objectives import Objective
from shardplan.schemas.plan import Plan, PlannedCluster
from shardplan.schemas.plan.training import Training
from shardplan.schemas.precision import policy_of
from shardplan.schemas.spec import Spec


def cluster_errors(spec: Spec) -> Diagnostics:
    """The errors in the cluster and the mesh, which can be checked without the model."""
    return errors_of(resolve_cluster(spec.cluster)) + tuple(mesh_errors(spec))


def _job(
    spec: Spec,
    lock: ModelLock,
    cluster: PlannedCluster,
    objective: Objective,
    training: Training,
    placing: PlacementInputs,
) -> Checked[Job]:
    kernels = choose_kernels(objective, placing, training, cluster, may_compile=spec.train.compile is not False)
    job = Job(spec, cluster, objective, training, placing, kernels, splits_conversations(spec, lock))
    errors = (
        *unevenly_split(placing.network, placing.tensor),
        *context_errors(spec.degrees.context, placing.graph, placing.network),
        *pipeline_errors(spec.degrees.pipeline, spec.sharding, placing.graph, placing.network),
        *miscounted_stages(spec.sharding, placing.graph),
        *unbounded_padding(training, job.forward),
        *unbatched_pairs(objective, job.forward, placing.graph),
        *fp8_errors(placing, spec.degrees.tensor),
        *group_errors(training.optimizer, placing.network, placing.graph),
    )
    return unless(errors, job)


def _network(spec: Spec, lock: ModelLock, graph: ModelGraph) -> Checked[Network]:
    """`graph` is the lock's, with the vocabulary extended."""
    record, stored_size = inspected_tokenizer(spec, lock), lock.graph.vocab_size
    adapted = attach_adapters(spec, graph).map(lambda network: with_extended_origins(network, graph, stored_size))
    return adapted.bind(lambda network: attach_token_rows(network, spec, record, graph, stored_size))


def resolve_job(spec: Spec, lock: ModelLock) -> Checked[Job]:
    """Runs the passes that come before the search. They are independent, so all of their errors are reported."""
    graph = extended_graph(spec, lock)
    objective = resolve_objective(spec, graph)
    network = _network(spec, lock, graph)
    rules = resolve_unit_rules(spec.sharding, graph)
    tensor = resolve_tensor_plan(spec, graph)
    experts = resolve_experts(spec, graph)
    dims = resolve_shard_dims(spec.sharding, graph)
    training = resolve_training(spec, graph)
    cluster = resolve_cluster(spec.cluster)
    errors = (
        *cluster_errors(spec),
        *cluster.map(lambda found: tuple(precision_errors(spec.precision, found))).value_or(()),
        *model_errors(spec.model, graph),
        *tokenizer_errors(spec, lock),
        *vocabulary_errors(spec, lock),
        *errors_of(objective, network, rules, tensor, experts, dims, training),
    )
    if errors:
        return Failure(errors)

    placing = Result.do(
        PlacementInputs(
            graph=graph,
            network=adapted,
            rules=unit_rules,
            tensor=with_sequence_split(tensor_plan.through_adapters(adapted), spec, graph, adapted),
            experts=frozenset(split_experts),
            shard_dims=shard_dims,
            dtypes=policy_of(spec.precision, spec.train.optimizer.master_weights),
            cpu_offload=spec.sharding.cpu_offload,
            fits_one_reduction=fits_one_reduction(spec, graph, adapted),
        )
        for adapted in network
        for unit_rules in rules
        for tensor_plan in tensor
        for split_experts in experts
        for shard_dims in dims
    )
    return Result.do(
        job
        for devices in cluster
        for chosen_objective in objective
        for settings in training
        for inputs in placing
        for job in _job(spec, lock, devices, chosen_objective, settings, inputs)
    )


def resolver(lock: ModelLock) -> Resolve:
    """A function that resolves other specs on the same model, for the search and the hints."""
    return lambda spec: resolve_job(spec, lock).value_or(None)


def _plan_job(job: Job, lock: ModelLock, spec_folder: str, notes: Diagnostics) -> Checked[Plan]:
    choice = choose_layout(job, resolver(lock))
    spec, graph = job.spec, job.placing.graph
    network = choice.job.placing.network
    mesh_advice: Diagnostics = ()
    if spec.parallel != "auto":
        mesh_advice = (*left_replicated(choice.layout, graph), *node_crossings(spec.cluster, choice.layout.mesh))
    found = (
        *uneven_shards(choice.layout),
        *fit_diagnostics(job, choice.memory, resolver(lock)),
        *model_advice(spec.model, lock, network.adapters),
        *precision_advice(job.placing, job.cluster, choice.layout),
        *unread_options(spec, lock),
        *network.notes,
        *unadapted_experts(network, graph),
        *mesh_advice,
        *uneven_heads(graph, choice.layout),
        *idle_pipeline(spec, choice.layout.mesh.pipeline, choice.speed),
        *ignored_settings(choice),
        *length_advice(job.training, graph),
        *job.kernels.notes,
        *notes,
    )
    if has_errors(found):
        return Failure(found)
    return Success(assemble(choice, lock, spec_folder, found))


def compile_plan(
    spec: Spec, lock: ModelLock, spec_folder: str = ".", notes: Diagnostics = ()
) -> Result[Plan, Diagnostics]:
    """Compiles the training sections of a spec. `compile_spec` also handles `serving`, which reads other files.

    `spec_folder` is the spec's folder, relative to the plan's. The spec's relative paths start there.
    `notes` come from reading the spec, and are kept in the plan.
    """
    check = partial(resolve_job, lock=lock)
    resolved = check(spec).alt(lambda errors: with_mesh_hints(errors, spec, check))
    return resolved.bind(lambda job: _plan_job(job, lock, spec_folder, notes))
