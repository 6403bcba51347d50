"""Checks a stored plan: on its own, and against the spec that it was compiled from."""

from contextlib import suppress
from pathlib import Path

from shardplan.checking.data import data_diagnostics
from shardplan.checking.report import Report
from shardplan.compiler.identity import sealed
from shardplan.compiler.verifier import broken_invariants
from shardplan.files.formats import as_stored, parse_plan
from shardplan.files.text import read_text
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostics, ShardplanError
from shardplan.schemas.plan import Plan, ServingPlan


def at_start_of(file: Path, diagnostics: Diagnostics) -> Diagnostics:
    """Points each diagnostic that has no line at the file's first. For plans, and files that cannot be parsed."""
    return tuple(found.in_file(str(file), found.line or 1, found.column or 1) for found in diagnostics)


def check_plan(file: Path, plan: Plan | ServingPlan, with_data: bool) -> Report:
    found = broken_invariants(plan) if isinstance(plan, Plan) else ()
    if plan.serving is not None:
        from shardplan.compiler.serving.section import broken_mappings

        found += broken_mappings(plan.serving)
    found += plan.diagnostics
    if with_data and isinstance(plan, Plan) and plan.data:
        found += data_diagnostics(plan.data, file.parent, plan, file.parent)
    return Report((), plan).adding(at_start_of(file, found))


def _stored_plan(file: Path) -> Plan | ServingPlan | None:
    """None if the file is not a readable plan."""
    with suppress(ShardplanError):
        if content := as_stored(file, read_text(file)):
            return parse_plan(file, content)
    return None


def staleness(plan_file: Path, spec_file: Path, compiled: Plan | ServingPlan) -> Diagnostics:
    """An error unless the file would run what the spec compiles to. Its estimates and wording may differ."""
    stored = _stored_plan(plan_file)
    if isinstance(stored, Plan) and isinstance(compiled, Plan) and None in (stored.tokenizer, compiled.tokenizer):
        # A plan with no tokenizer inspects the same one when it runs.
        stored, compiled = (sealed(Plan(**each.fields_except("tokenizer"))) for each in (stored, compiled))
    if stored and stored.fingerprint == compiled.fingerprint:
        return ()
    state = "is not what" if plan_file.is_file() else "does not exist; it should be what"
    hint = (
        f"`shardplan diff {plan_file} {spec_file}` shows the change; run compile without --check, and commit the plan"
    )
    return at_start_of(plan_file, (codes.PLAN_STALE.at("", f"{plan_file} {state} {spec_file} compiles to", hint),))
