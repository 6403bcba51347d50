"""From a spec to a checked plan: reads the files that it names, runs the compiler, and checks the data."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from returns.result import Failure, Result

from shardplan.checking.data import data_diagnostics
from shardplan.checking.report import Report
from shardplan.compiler.compile import cluster_errors, compile_plan, resolve_job
from shardplan.compiler.passes.data import resolve_data
from shardplan.compiler.results import Checked, errors_of, unless
from shardplan.files.document import Document
from shardplan.files.importers.adapters import with_adapter_read
from shardplan.files.paths import way_between
from shardplan.files.saved_adapters import init_from_errors
from shardplan.files.specs import ParsedSpec, parse_spec
from shardplan.models.locks import load_job_lock
from shardplan.schemas.diagnostic import Diagnostics, ShardplanError
from shardplan.schemas.graph import ModelLock
from shardplan.schemas.plan import Plan
from shardplan.schemas.spec import Spec

FindLock = Callable[[Spec], ModelLock]


def compile_training(spec: Spec, spec_folder: Path, plan_folder: Path | None, find_lock: FindLock) -> Checked[Plan]:
    """Compiles all but the `serving` section. One mistake does not hide others that are independent of it."""
    notes: Diagnostics = ()
    adapter_errors: Diagnostics = ()
    try:
        spec, notes = with_adapter_read(spec, spec_folder)
    except ShardplanError as error:
        spec, adapter_errors = Spec(**spec.fields_except("adapter")), error.diagnostics
    try:
        lock = find_lock(spec)
    except ShardplanError as error:
        return Failure(adapter_errors + error.diagnostics + cluster_errors(spec))
    if adapter_errors:
        others = (found for found in errors_of(resolve_job(spec, lock)) if found.path != "adapter")
        return Failure((*adapter_errors, *others))

    folder = plan_folder or spec_folder
    compiled = compile_plan(spec, lock, way_between(folder, spec_folder), notes)
    return compiled.bind(lambda plan: unless(init_from_errors(plan, folder.resolve()), plan))


def compile_spec(
    spec: Spec, spec_folder: Path | str = ".", plan_folder: Path | str | None = None
) -> Result[Plan, Diagnostics]:
    """The spec's relative paths start at `spec_folder`, and the plan's at `plan_folder` (by default the same)."""
    spec_folder = Path(spec_folder)
    training = compile_training(
        spec, spec_folder, Path(plan_folder or spec_folder), partial(load_job_lock, base=spec_folder)
    )
    if spec.serving is None:
        return training
    from shardplan.serving.plans import with_serving

    return with_serving(training, spec, spec_folder)


def _compile_what_parsed(parsed: ParsedSpec, spec_folder: Path, plan_folder: Path | None) -> Report:
    spec = parsed.spec
    may_only_serve = not spec.has_training_sections
    if "model" in parsed.dropped or (may_only_serve and "serving" in parsed.dropped):
        return Report(cluster_errors(spec))
    if may_only_serve and spec.serving is not None:
        from shardplan.serving.plans import serving_plan

        return Report.of(serving_plan(spec, spec_folder, way_between(plan_folder or spec_folder, spec_folder)))
    return Report.of(compile_spec(spec, spec_folder, plan_folder))


def _data_diagnostics(parsed: ParsedSpec, spec_folder: Path, plan: Plan | None, plan_folder: Path) -> Diagnostics:
    if parsed.spec.data is None or any(path.startswith(("data", "objective")) for path in parsed.dropped):
        return ()
    objective = plan.objective if plan else parsed.spec.objective
    return data_diagnostics(resolve_data(parsed.spec.data, "."), spec_folder, objective, plan, plan_folder)


def check_spec(document: Document, plan_folder: Path | None, with_data: bool) -> Report:
    """The diagnostics point at their lines in the document, and are sorted by them."""
    parsed = parse_spec(document)
    folder = document.file.parent
    report = _compile_what_parsed(parsed, folder, plan_folder)
    found = [*parsed.errors, *document.remarks]
    for each in report.diagnostics:
        # Parts of the spec that did not parse were replaced by defaults, which must not cause diagnostics themselves.
        if not parsed.errors or (each.severity == "error" and not parsed.follows_from_errors(each)):
            found.append(each)
    if with_data:
        found += _data_diagnostics(parsed, folder, report.plan, plan_folder or folder)
    located = sorted(map(document.locate, found), key=lambda each: (each.line or 0, each.column or 0))
    return Report((), report.compiled).adding(tuple(located))
