"""Compiling and checking files. Nothing here imports torch while the model's graph is cached or locked."""

from contextlib import suppress
from pathlib import Path

from returns.result import Failure, Result, Success

from shardplan.checking.report import Report
from shardplan.compiler.compile import cluster_errors, compile_plan, resolve_job
from shardplan.compiler.passes.data import resolve_data
from shardplan.compiler.paths import source_seen_from
from shardplan.compiler.results import errors_of, unless
from shardplan.compiler.verifier import broken_invariants
from shardplan.data.check import check_data
from shardplan.files.document import Document, parse_document
from shardplan.files.formats import as_stored, parse_plan, to_json, write_record
from shardplan.files.importers.adapters import with_adapter_read
from shardplan.files.paths import way_between
from shardplan.files.saved_adapters import init_from_errors
from shardplan.files.specs import ParsedSpec, parse_spec
from shardplan.files.text import read_text
from shardplan.models.locks import load_lock
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic, Diagnostics, ShardplanError, has_errors
from shardplan.schemas.graph import ModelLock
from shardplan.schemas.plan import Plan, ServingPlan
from shardplan.schemas.spec import Model, Spec


def _compile_training(spec: Spec, spec_folder: Path, plan_folder: Path | None) -> Result[Plan, Diagnostics]:
    unread: Diagnostics = ()
    try:
        spec, notes = with_adapter_read(spec, spec_folder)
    except ShardplanError as error:
        spec, notes, unread = spec.model_copy(update={"adapter": None}), (), error.diagnostics
    try:
        lock = load_lock(spec.model, spec_folder)
    except ShardplanError as error:
        return Failure(unread + error.diagnostics + cluster_errors(spec))
    if unread:
        others = (found for found in errors_of(resolve_job(spec, lock)) if found.path != "adapter")
        return Failure((*unread, *others))
    compiled = compile_plan(spec, lock, way_between(plan_folder or spec_folder, spec_folder), notes)
    return compiled.bind(lambda plan: unless(init_from_errors(plan, (plan_folder or spec_folder).resolve()), plan))


def compile_spec(spec: Spec, spec_folder: Path = Path(), plan_folder: Path | None = None) -> Result[Plan, Diagnostics]:
    """The spec's relative paths start at `spec_folder`, and the plan's at `plan_folder` (by default the same)."""
    training = _compile_training(spec, spec_folder, plan_folder)
    if spec.serving is None:
        return training
    from shardplan.serving.plans import with_serving

    return with_serving(training, spec, spec_folder)


def _compile_serving_alone(spec: Spec, spec_folder: Path, plan_folder: Path | None) -> Report:
    from shardplan.serving.plans import serving_plan

    result = serving_plan(spec, spec_folder, way_between(plan_folder or spec_folder, spec_folder))
    if isinstance(result, Failure):
        return Report(result.failure())
    return Report(result.unwrap().diagnostics, result.unwrap())


def _plan_errors(plan: Plan | ServingPlan) -> Diagnostics:
    errors = broken_invariants(plan) if isinstance(plan, Plan) else ()
    if plan.serving is None:
        return errors
    from shardplan.compiler.serving.section import broken_mappings

    return errors + broken_mappings(plan.serving)


def _compile_what_parsed(parsed: ParsedSpec, spec_folder: Path, plan_folder: Path | None) -> Report:
    may_only_serve = not parsed.spec.has_training_sections
    if "model" in parsed.dropped or (may_only_serve and "serving" in parsed.dropped):
        return Report(cluster_errors(parsed.spec))
    if may_only_serve and parsed.spec.serving is not None:
        return _compile_serving_alone(parsed.spec, spec_folder, plan_folder)
    result = compile_spec(parsed.spec, spec_folder, plan_folder)
    if isinstance(result, Success):
        plan: Plan = result.unwrap()
        return Report(plan.diagnostics + broken_invariants(plan), plan)
    return Report(result.failure())


def _compile_document(document: Document, plan_folder: Path | None, with_data: bool) -> Report:
    parsed = parse_spec(document)
    report = _compile_what_parsed(parsed, document.file.parent, plan_folder)
    later = (
        found
        for found in report.diagnostics
        if not parsed.errors or (found.severity == "error" and not parsed.follows_from_errors(found))
    )
    # Beside the plan's diagnostics and not among them, so that the plan is the same wherever the data is.
    data = parsed.spec.data if with_data and not any(path.startswith("data") for path in parsed.dropped) else None
    loss = report.plan.forward.loss if report.plan else None
    in_data = check_data(resolve_data(data, "."), document.file.parent, loss) if data else ()
    located = sorted(
        map(document.locate, (*parsed.errors, *later, *in_data)), key=lambda each: (each.line or 0, each.column or 0)
    )
    return Report(tuple(located), None if has_errors(located) else report.compiled)


def _in_plan(file: Path, found: Diagnostic) -> Diagnostic:
    return found.model_copy(update={"file": str(file), "line": found.line or 1, "column": found.column or 1})


def located(file: Path, diagnostics: Diagnostics) -> Diagnostics:
    """Each at its place in the spec, or at the start of a plan or of a file that cannot be read."""
    with suppress(ShardplanError):
        if as_stored(file, text := read_text(file)) is None:
            return tuple(map(parse_document(file, text).locate, diagnostics))
    return tuple(_in_plan(file, found) for found in diagnostics)


def _check(file: Path, plan_folder: Path | None, with_data: bool = True) -> Report:
    try:
        text = read_text(file)
        if (stored := as_stored(file, text)) is None:
            return _compile_document(parse_document(file, text), plan_folder, with_data)
        plan = parse_plan(file, stored)
    except ShardplanError as error:
        return Report(tuple(_in_plan(file, found) for found in error.diagnostics))
    in_data = (
        check_data(plan.data, file.parent, plan.forward.loss)
        if with_data and isinstance(plan, Plan) and plan.data
        else ()
    )
    diagnostics = tuple(_in_plan(file, found) for found in _plan_errors(plan) + plan.diagnostics + in_data)
    return Report(diagnostics, None if has_errors(diagnostics) else plan)


def check_file(file: Path | str, plan_folder: Path | None = None, deep: bool = False) -> Report:
    """Compiles a spec, or verifies a plan. The plan's paths start at `plan_folder`, or else at the file's folder.

    `deep` also runs two full-size steps on fake tensors. That imports torch, and needs no process group to be open.
    """
    report = _check(file := Path(file), plan_folder)
    if not deep or report.plan is None:
        return report
    from shardplan.verification.deep import check_deep

    found = report.diagnostics + located(file, check_deep(report.plan, plan_folder or file.parent))
    return Report(found, None if has_errors(found) else report.plan)


def _if_current(report: Report, spec_file: Path, plan_file: Path) -> Report:
    if report.compiled is None or (plan_file.is_file() and read_text(plan_file) == to_json(report.compiled)):
        return report
    state = "is not what" if plan_file.is_file() else "does not exist; it should be what"
    hint = (
        f"`shardplan diff {plan_file} {spec_file}` shows the change; run compile without --check, and commit the plan"
    )
    stale = codes.PLAN_STALE.at("", f"{plan_file} {state} {spec_file} compiles to", hint)
    return Report((*report.diagnostics, _in_plan(plan_file, stale)))


def _if_stored(file: Path, text: str) -> Diagnostics:
    problem = codes.INVALID_VALUE.at("", f"{file} is not a spec", "name the spec that it came from")
    return () if as_stored(file, text) is None else (_in_plan(file, problem),)


def compile_file(spec_file: Path | str, plan_file: Path | str, only_check: bool = False) -> Report:
    """Writes the plan, unless there are errors. `only_check` writes nothing: a plan file that differs is an error."""
    spec_file, plan_file = Path(spec_file), Path(plan_file)
    if errors := _if_stored(spec_file, read_text(spec_file)):
        return Report(errors)
    report = check_file(spec_file, plan_file.parent)
    if only_check:
        return _if_current(report, spec_file, plan_file)
    if report.compiled is not None:
        write_record(plan_file, report.compiled)
    return report


def read_spec(file: Path | str) -> Spec:
    file, text = Path(file), read_text(Path(file))
    if errors := _if_stored(file, text):
        raise ShardplanError(*errors)
    document = parse_document(file, text)
    parsed = parse_spec(document)
    if parsed.errors:
        raise ShardplanError(*map(document.locate, parsed.errors))
    return parsed.spec


def load_plan(file: Path | str) -> Plan:
    """A verified plan, from a plan file or a spec."""
    return _check(Path(file), None, with_data=False).unwrap()


def inspect_model(model: Model, lock_file: Path | None = None) -> ModelLock:
    """Inspects the model afresh, and updates the cache. A relative source starts at the working folder."""
    lock = load_lock(model, Path(), refresh=True)
    if lock_file is not None:
        source = source_seen_from(way_between(lock_file.parent, Path()), lock.source)
        write_record(lock_file, lock.model_copy(update={"source": source}))
    return lock
