"""Checks a stored plan: on its own, and against the spec that it was compiled from."""

from contextlib import suppress
from pathlib import Path

from shardplan.checking.data import data_diagnostics
from shardplan.checking.report import Report
from shardplan.compiler.identity import sealed
from shardplan.compiler.verifier import broken_invariants
from shardplan.files.formats import as_stored, is_from_this_release, parse_plan
from shardplan.files.text import read_text
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostics, ShardplanError
from shardplan.schemas.plan import Plan, ServingPlan
from shardplan.schemas.plan.forward import Forward
from shardplan.schemas.plan.layout import Layout, PlannedParameter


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
        found += data_diagnostics(plan.data, file.parent, plan.objective, plan, file.parent)
    return Report((), plan).adding(at_start_of(file, found))


def _stored_plan(file: Path) -> tuple[Plan | ServingPlan | None, bool]:
    """None if the file is not a readable plan. Then whether this release wrote it."""
    with suppress(ShardplanError):
        if content := as_stored(file, read_text(file)):
            return parse_plan(file, content), is_from_this_release(content)
    return None, False


def _has_chosen(plan: Plan, subject: str) -> bool:
    return any(each.subject == subject for each in plan.decisions)


def _layout_with_choices_of(stored: Plan, compiled: Plan) -> Layout:
    """Takes over how the blocks run, wherever the spec left that to the compiler."""
    taken: list[str] = []
    if _has_chosen(stored, "compile") and _has_chosen(compiled, "compile"):
        taken += ["compiled", "compile_from_tokens"]
    if _has_chosen(stored, "activation_checkpointing") and _has_chosen(compiled, "activation_checkpointing"):
        taken += ["checkpointed", "selectively_checkpointed"]
    if _has_chosen(compiled, "activation_offload"):
        taken.append("offloaded")
    fields = {name: getattr(stored.layout, name) for name in taken}
    if compiled.layout.sequence and not _has_chosen(stored, "sequence_parallel"):
        summed_over = {each.name: each.summed_over for each in stored.layout.parameters}
        fields["sequence"] = stored.layout.sequence
        fields["parameters"] = tuple(
            PlannedParameter(**each.fields_except("summed_over"), summed_over=summed_over.get(each.name, ()))
            for each in compiled.layout.parameters
        )
    return Layout(**compiled.layout.fields_except(*fields), **fields)


def _with_kernels_of(stored: Plan, compiled: Plan) -> Plan:
    """Takes over the choices that no key of the spec decides, and that change only speed and memory."""
    forward = Forward(
        **stored.forward.fields_except("batching", "fused_lora", "virtual_tokens"),
        batching=compiled.forward.batching,
        fused_lora=compiled.forward.fused_lora,
        virtual_tokens=compiled.forward.virtual_tokens,
    )
    layout = _layout_with_choices_of(stored, compiled)
    others = compiled.fields_except("forward", "layout", "backend", "device_checks")
    return sealed(
        Plan(**others, forward=forward, layout=layout, backend=stored.backend, device_checks=stored.device_checks)
    )


def staleness(plan_file: Path, spec_file: Path, compiled: Plan | ServingPlan) -> Diagnostics:
    """An error unless the file would run what the spec compiles to. Its estimates and wording may differ.

    So may the kernels of a plan from another release, or every upgrade would fail every CI.
    """
    stored, is_current = _stored_plan(plan_file)
    if isinstance(stored, Plan) and isinstance(compiled, Plan) and None in (stored.tokenizer, compiled.tokenizer):
        # A plan with no tokenizer inspects the same one when it runs.
        stored, compiled = (sealed(Plan(**each.fields_except("tokenizer"))) for each in (stored, compiled))
    if stored and stored.fingerprint == compiled.fingerprint:
        return ()
    if (
        not is_current
        and isinstance(stored, Plan)
        and isinstance(compiled, Plan)
        and stored.fingerprint == _with_kernels_of(stored, compiled).fingerprint
    ):
        message = f"{plan_file} is from another release, and still runs the same job with that release's kernels"
        return at_start_of(plan_file, (codes.NEWER_KERNELS.at("", message, "compile it again to get today's"),))
    state = "is not what" if plan_file.is_file() else "does not exist; it should be what"
    hint = (
        f"`shardplan diff {plan_file} {spec_file}` shows the change; run compile without --check, and commit the plan"
    )
    return at_start_of(plan_file, (codes.PLAN_STALE.at("", f"{plan_file} {state} {spec_file} compiles to", hint),))
