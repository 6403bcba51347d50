"""A plan in one line."""

from shardplan.compiler.wording import gib
from shardplan.reports.diagnostics import printable
from shardplan.schemas.mesh import Axis, Parallel
from shardplan.schemas.plan import Plan, PlannedServing, ServingPlan


def _mappings_of(serving: PlannedServing) -> str:
    phases = f"prefill {serving.prefill.mapping.label}, decode {serving.decode.mapping.label}"
    return f"serves with {serving.engine or 'any engine'} on {serving.cluster.device}: {phases}"


def summary_of(plan: Plan | ServingPlan) -> str:
    if isinstance(plan, ServingPlan):
        return printable(_mappings_of(plan.serving))
    mesh, summary = plan.layout.mesh, plan.summary
    axes = mesh.active(map(Axis, Parallel.model_fields))
    degrees = ", ".join(f"{axis} {mesh.size(axis)}" for axis in axes) or "one process"
    return printable(
        f"{plan.model.architecture}, {summary.trainable_parameters:,} of {summary.base_parameters:,} parameters "
        f"trained, {degrees}, about {gib(plan.memory.needed_bytes)} on each {plan.cluster.device}"
        + (f"; {_mappings_of(plan.serving)}" if plan.serving else "")
    )
