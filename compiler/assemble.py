"""Puts the passes' results together as a plan."""

from collections.abc import Iterable

from shardplan.compiler.identity import JobSettings, sealed
from shardplan.compiler.job import Job
from shardplan.compiler.passes.data import resolve_data
from shardplan.compiler.passes.device_checks import plan_device_checks
from shardplan.compiler.passes.kernels import choose_backend
from shardplan.compiler.passes.model import plan_model
from shardplan.compiler.passes.optimizer import parameter_groups
from shardplan.compiler.passes.precision import fp8_layers
from shardplan.compiler.passes.tokenizer import plan_tokenizer, tokenizer_request
from shardplan.compiler.paths import seen_from
from shardplan.compiler.search.choices import Choice
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.graph import ModelLock
from shardplan.schemas.plan import Plan, Summary
from shardplan.schemas.plan.adapters import ResolvedAdapter


def _job_id(job: Job, lock: ModelLock) -> str:
    """Paths count as the spec wrote them, so that the id does not depend on where the plan is saved."""
    spec = job.spec
    return JobSettings(
        source=lock.source,
        config=lock.graph.config,
        init=spec.model.init,
        precision=spec.precision,
        objective=job.objective,
        adapters=job.placing.network.adapters,
        data=resolve_data(spec.data, ".") if spec.data else None,
        training=job.training,
        tokenizer=spec.tokenizer,
    ).job_id()


def _adapter_seen_from(folder: str, adapter: ResolvedAdapter) -> ResolvedAdapter:
    if adapter.init_from is None:
        return adapter
    return type(adapter)(**adapter.fields_except("init_from"), init_from=seen_from(folder, adapter.init_from))


def assemble(choice: Choice, lock: ModelLock, spec_folder: str, diagnostics: Iterable[Diagnostic]) -> Plan:
    job = choice.job
    spec, graph, network = job.spec, job.placing.graph, job.placing.network
    plan = Plan(
        fingerprint="",
        job_id=_job_id(job, lock),
        summary=Summary(
            base_parameters=sum(parameter.elements for parameter in graph.parameters),
            trainable_parameters=sum(weight.elements for weight in network.weights if weight.trainable),
        ),
        memory=choice.memory,
        speed=choice.speed,
        decisions=(
            *choice.decisions,
            *job.placing.rules.decisions,
            *job.placing.tensor.decisions,
            *network.decisions,
            *job.kernels.decisions,
        ),
        diagnostics=tuple(diagnostics),
        cluster=job.cluster,
        backend=choose_backend(job.cluster),
        precision=spec.precision,
        dtypes=job.dtypes,
        fp8_layers=tuple(layer.name for layer in fp8_layers(graph, job.dtypes)),
        objective=job.objective,
        data=resolve_data(spec.data, spec_folder) if spec.data else None,
        output=seen_from(spec_folder, spec.output) if spec.output else None,
        training=job.training,
        parameter_groups=parameter_groups(job.training.optimizer, network, graph),
        micro_batch_tokens=choice.settings.micro_batch_tokens,
        forward=job.forward,
        device_checks=plan_device_checks(choice),
        model=plan_model(spec.model, lock, graph, spec_folder),
        adapters=tuple(_adapter_seen_from(spec_folder, adapter) for adapter in network.adapters),
        layout=choice.layout,
        tokenizer_request=tokenizer_request(spec, spec_folder),
        tokenizer=plan_tokenizer(spec, lock, spec_folder),
    )
    return sealed(plan)
