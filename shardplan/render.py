"""Diagnostics as text for people, and as JSON for programs."""

import json
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from shardplan.compiler.wording import gib
from shardplan.files.text import read_text
from shardplan.schemas.base import Axis
from shardplan.schemas.diagnostic import Diagnostic, ShardplanError, has_errors
from shardplan.schemas.plan import Plan, PlannedServing, ServingPlan

_LONGEST_QUOTE = 160


def printable(text: str) -> str:
    """Names from a file must not steer the terminal or start a line of their own."""
    return "".join(character if character.isprintable() else " " for character in text)


@cache
def _lines_of(file: str) -> list[str]:
    with suppress(ShardplanError):
        return read_text(Path(file)).split("\n")
    return []


def _quote(found: Diagnostic) -> list[str]:
    if found.file is None or found.line is None or found.column is None:
        return []
    line = "".join(_lines_of(found.file)[found.line - 1 : found.line])
    if not line.strip(" {") or len(line) > _LONGEST_QUOTE:
        return []
    return [f"  {line}", f"  {' ' * (found.column - 1)}^"]


def as_text(found: Diagnostic) -> str:
    place = ":".join(str(part) for part in (found.file, found.line, found.column) if part is not None)
    headline = f"{place}{': ' if place else ''}{found.severity}[{found.code}]: {found.message}"
    return "\n".join(map(printable, (headline, *_quote(found), f"  hint: {found.hint}")))


def _mappings_of(serving: PlannedServing) -> str:
    phases = f"prefill {serving.prefill.mapping.label}, decode {serving.decode.mapping.label}"
    return f"serves with {serving.engine or 'any engine'} on {serving.cluster.device}: {phases}"


def summary_of(plan: Plan | ServingPlan) -> str:
    if isinstance(plan, ServingPlan):
        return printable(_mappings_of(plan.serving))
    mesh, summary = plan.layout.mesh, plan.summary
    axes = mesh.active((Axis.REPLICATE, Axis.SHARD, Axis.TENSOR, Axis.EXPERT))
    degrees = ", ".join(f"{axis} {mesh.size(axis)}" for axis in axes) or "one process"
    return printable(
        f"{plan.model.architecture}, {summary.trainable_parameters:,} of {summary.base_parameters:,} parameters "
        f"trained, {degrees}, about {gib(plan.memory.peak_bytes)} on each {plan.cluster.device}"
        + (f"; {_mappings_of(plan.serving)}" if plan.serving else "")
    )


def as_json(diagnostics: Iterable[Diagnostic], ok: bool = True) -> str:
    found = list(diagnostics)
    return json.dumps(
        {"ok": ok and not has_errors(found), "diagnostics": [each.model_dump() for each in found]}, indent=2
    )
