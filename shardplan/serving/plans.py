"""A spec's `serving` section as a plan of its own, or as an entry in a training plan."""

from collections.abc import Sequence
from pathlib import Path

from returns.result import Failure, Result

from shardplan.compiler.identity import sealed
from shardplan.compiler.paths import source_seen_from
from shardplan.compiler.results import Checked, errors_of
from shardplan.compiler.serving.section import compile_serving, settings_errors
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.plan import Plan, ServingPlan
from shardplan.schemas.plan.adapters import ResolvedAdapter
from shardplan.schemas.spec import Spec
from shardplan.serving.shapes import load_model


def serving_plan(
    spec: Spec, spec_folder: Path, way_to_spec: str = ".", adapters: Sequence[ResolvedAdapter] = ()
) -> Checked[ServingPlan]:
    """`way_to_spec` leads from the plan's folder to `spec_folder`."""
    assert spec.serving is not None
    try:
        source, shape = load_model(spec.model.source, spec_folder, spec.model.revision)
    except ShardplanError as error:
        return Failure(error.diagnostics + settings_errors(spec.serving, spec.cluster))
    source = source_seen_from(way_to_spec, source)
    return Result.do(
        sealed(ServingPlan(fingerprint="", diagnostics=found, source=source, serving=planned))
        for planned, found in compile_serving(spec.serving, spec.cluster, shape, adapters)
    )


def _joined(plan: Plan, entry: ServingPlan) -> Plan:
    diagnostics = plan.diagnostics + entry.diagnostics
    return sealed(Plan(**plan.fields_except("serving", "diagnostics"), serving=entry.serving, diagnostics=diagnostics))


def with_serving(training: Checked[Plan], spec: Spec, spec_folder: Path) -> Checked[Plan]:
    serving = serving_plan(spec, spec_folder, adapters=training.map(lambda plan: plan.adapters).value_or(()))
    if errors := errors_of(training, serving):
        return Failure(tuple(dict.fromkeys(errors)))  # both halves see a mistake in the model or the cluster
    return Result.do(_joined(plan, entry) for plan in training for entry in serving)
