"""Puts the passes' results together and seals them with the plan's two identities."""

from collections.abc import Iterable
from typing import TypeVar

from shardplan.compiler.identity import digest, fingerprint_of
from shardplan.compiler.parallel.placement import PlacementInputs
from shardplan.compiler.passes.data import resolve_data, trained_rows
from shardplan.compiler.paths import seen_from
from shardplan.compiler.search.choices import Choice
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.graph import ModelLock
from shardplan.schemas.plan import Plan, ServingPlan, Summary
from shardplan.schemas.plan.training import RESUMABLE_SETTINGS, Training
from shardplan.schemas.spec import Spec

AnyPlan = TypeVar("AnyPlan", Plan, ServingPlan)


def _job_id(spec: Spec, lock: ModelLock, placing: PlacementInputs, training: Training) -> str:
    """Paths count as the spec wrote them, so the id does not depend on where the plan is saved."""
    return digest(
        {
            "model": [lock.source.model_dump(mode="json"), lock.graph.config, spec.model.init],
            "precision": spec.precision,
            "adapters": [adapter.model_dump(mode="json", exclude={"merge"}) for adapter in placing.network.adapters],
            "data": spec.data and trained_rows(spec.data),
            "training": training.model_dump(mode="json", exclude=RESUMABLE_SETTINGS),
        }
    )


def sealed(plan: AnyPlan) -> AnyPlan:
    return plan.model_copy(update={"fingerprint": fingerprint_of(plan.model_dump(mode="json"))})


def assemble(choice: Choice, lock: ModelLock, spec_folder: str, diagnostics: Iterable[Diagnostic]) -> Plan:
    job = choice.job
    spec, placing, training = job.spec, job.placing, job.training
    plan = Plan(
        fingerprint="",
        job_id=_job_id(spec, lock, placing, training),
        summary=Summary(
            base_parameters=sum(parameter.elements for parameter in lock.graph.parameters),
            trainable_parameters=sum(weight.elements for weight in placing.network.weights if weight.trainable),
        ),
        memory=choice.memory,
        speed=choice.speed,
        decisions=(*choice.decisions, *placing.rules.decisions, *placing.network.decisions, *job.step.decisions),
        diagnostics=tuple(diagnostics),
        cluster=job.cluster,
        precision=spec.precision,
        data=resolve_data(spec.data, spec_folder) if spec.data else None,
        output=spec.output and seen_from(spec_folder, spec.output),
        training=training,
        micro_batch_tokens=choice.micro_batch_tokens,
        forward=job.forward,
        model=job.model,
        adapters=tuple(
            adapter.model_copy(update={"init_from": adapter.init_from and seen_from(spec_folder, adapter.init_from)})
            for adapter in placing.network.adapters
        ),
        layout=choice.layout,
    )
    return sealed(plan)
