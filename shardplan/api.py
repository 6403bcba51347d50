"""The functions that take files by name. None imports torch while the model's graph is cached or in a lock file."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from shardplan.checking.plans import at_start_of, check_plan, staleness
from shardplan.checking.preflight import with_preflight
from shardplan.checking.report import Report
from shardplan.checking.specs import check_spec
from shardplan.compiler.paths import source_seen_from
from shardplan.files.document import Document, parse_document
from shardplan.files.formats import as_stored, parse_plan, write_record
from shardplan.files.importers.recipes import is_recipe
from shardplan.files.overrides import with_overrides
from shardplan.files.paths import way_between
from shardplan.files.specs import parse_spec
from shardplan.files.text import read_text
from shardplan.models.locks import load_lock
from shardplan.models.tokenizer.untrained import with_untrained_ids
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostics, ShardplanError
from shardplan.schemas.graph import ModelLock
from shardplan.schemas.plan import Plan
from shardplan.schemas.spec import Model, Spec


def _spec_document(file: Path, text: str, overrides: Sequence[str]) -> Document:
    document = parse_document(file, text, may_repeat=is_recipe)
    if isinstance(document.content, Mapping) and is_recipe(document.content):
        from shardplan.files.importers.recipes.document import translated

        return translated(document, overrides, file.parent)
    return with_overrides(document, overrides)


def remarks_on(file: Path, overrides: Sequence[str]) -> Diagnostics:
    """What a recipe's translation left out or changed. A spec or a plan has none."""
    text = read_text(file)
    return () if as_stored(file, text) is not None else _spec_document(file, text, overrides).remarks


def located(file: Path, diagnostics: Diagnostics, overrides: Sequence[str] = ()) -> Diagnostics:
    """Places each diagnostic in the spec, or at the start of a plan or of a file that cannot be read."""
    with suppress(ShardplanError):
        text = read_text(file)
        if diagnostics and as_stored(file, text) is None:
            return tuple(map(_spec_document(file, text, overrides).locate, diagnostics))
    return at_start_of(file, diagnostics)


def report_on(file: Path, plan_folder: Path | None, overrides: Sequence[str], with_data: bool = True) -> Report:
    """Compiles a spec, or verifies a plan, without the preflight: the plan may be for another machine."""
    try:
        text = read_text(file)
        if (stored := as_stored(file, text)) is None:
            return check_spec(_spec_document(file, text, overrides), plan_folder, with_data)
        if overrides:
            message = f"--set changes a spec, and {file} is a plan"
            raise ShardplanError(codes.INVALID_VALUE.at("", message, "name the spec that it came from"))
        return check_plan(file, parse_plan(file, stored), with_data)
    except ShardplanError as error:
        return Report(at_start_of(file, error.diagnostics))


def check_file(
    file: Path | str, plan_folder: Path | str | None = None, deep: bool = False, overrides: Sequence[str] = ()
) -> Report:
    """Compiles a spec, or verifies a plan, and holds it against the files on this machine.

    The plan's paths start at `plan_folder`, or else at the file's folder. `overrides` are `KEY=VALUE`, as for `--set`.
    `deep` also runs two full-size steps on fake tensors. That imports torch, and needs no process group to be open.
    """
    file = Path(file)
    folder = file.parent if plan_folder is None else Path(plan_folder)
    report = report_on(file, None if plan_folder is None else folder, overrides)
    if report.plan is not None:
        report = with_preflight(report, report.plan, folder, partial(located, file, overrides=overrides))
    if not deep or report.plan is None:
        return report
    from shardplan.verification.deep import check_deep

    return report.adding(located(file, check_deep(report.plan, folder), overrides))


def _errors_unless_spec(file: Path, text: str) -> Diagnostics:
    if as_stored(file, text) is None:
        return ()
    return at_start_of(file, (codes.INVALID_VALUE.at("", f"{file} is not a spec", "name the spec that it came from"),))


def compile_file(
    spec_file: Path | str, plan_file: Path | str, only_check: bool = False, overrides: Sequence[str] = ()
) -> Report:
    """Writes the plan, unless there are errors.

    `only_check` writes nothing, and it is an error if the plan file would not run what the spec compiles to.
    """
    spec_file, plan_file = Path(spec_file), Path(plan_file)
    if errors := _errors_unless_spec(spec_file, read_text(spec_file)):
        return Report(errors)
    report = report_on(spec_file, plan_file.parent, overrides)
    if report.compiled is None:
        return report
    if only_check:
        return report.adding(staleness(plan_file, spec_file, report.compiled))
    write_record(plan_file, report.compiled)
    return report


def read_spec(file: Path | str, overrides: Sequence[str] = ()) -> Spec:
    file = Path(file)
    text = read_text(file)
    if errors := _errors_unless_spec(file, text):
        raise ShardplanError(*errors)
    document = _spec_document(file, text, overrides)
    parsed = parse_spec(document)
    if parsed.errors:
        raise ShardplanError(*map(document.locate, parsed.errors))
    return parsed.spec


def load_plan(file: Path | str, overrides: Sequence[str] = ()) -> Plan:
    """A verified plan, from a plan file or a spec."""
    return report_on(Path(file), None, overrides, with_data=False).unwrap()


def inspect_model(model: Model, lock_file: Path | str | None = None) -> ModelLock:
    """Inspects the model afresh, and updates the cache. A relative source starts at the working folder."""
    lock = load_lock(model, Path(), refresh=True)
    if lock.tokenizer and lock.tokenizer.untrained_ids is None:
        tokenizer = with_untrained_ids(lock.tokenizer, lock.source, Path(), lock.graph)
        lock = ModelLock(**lock.fields_except("tokenizer"), tokenizer=tokenizer)
    if lock_file is not None:
        source = source_seen_from(way_between(Path(lock_file).parent, Path()), lock.source)
        write_record(Path(lock_file), ModelLock(**lock.fields_except("source"), source=source))
    return lock
