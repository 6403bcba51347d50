"""A spec's `serving` section as a plan of its own, or as an entry in a training plan."""

from pathlib import Path

from returns.result import Failure, Success

from shardplan.compiler.assemble import sealed
from shardplan.compiler.paths import source_seen_from
from shardplan.compiler.results import Checked, errors_of
from shardplan.compiler.serving.section import compile_serving, settings_errors
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.plan import Plan, ServingPlan
from shardplan.schemas.spec import Spec
from shardplan.serving.shapes import load_model


def serving_plan(spec: Spec, spec_folder: Path, way_to_spec: str = ".") -> Checked[ServingPlan]:
    """`way_to_spec` leads from the plan's folder to `spec_folder`."""
    assert spec.serving is not None
    try:
        source, shape = load_model(spec.model.source, spec_folder, spec.model.revision)
    except ShardplanError as error:
        return Failure(error.diagnostics + settings_errors(spec.serving, spec.cluster))
    try:
        result = compile_serving(spec.serving, spec.cluster, shape)
    except ShardplanError as error:  # an engine cannot read its arguments
        return Failure(tuple(each.model_copy(update={"path": "serving.engine_args"}) for each in error.diagnostics))
    if isinstance(result, Failure):
        return Failure(result.failure())
    planned, found = result.unwrap()
    source = source_seen_from(way_to_spec, source)
    return Success(sealed(ServingPlan(fingerprint="", diagnostics=found, source=source, serving=planned)))


def with_serving(training: Checked[Plan], spec: Spec, spec_folder: Path) -> Checked[Plan]:
    serving = serving_plan(spec, spec_folder)
    if errors := errors_of(training, serving):
        return Failure(tuple(dict.fromkeys(errors)))  # both halves see a mistake in the model or the cluster
    plan, entry = training.unwrap(), serving.unwrap()
    added = {"serving": entry.serving, "diagnostics": plan.diagnostics + entry.diagnostics}
    return Success(sealed(plan.model_copy(update=added)))
