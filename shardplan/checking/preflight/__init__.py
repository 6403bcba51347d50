"""Holds a plan against this machine's files before a job starts. It reads no tensors, and imports no torch.

`check` and `run` use the same one. What is here and broken is an error for both. What is not here stops only a run.
"""

from collections.abc import Callable
from pathlib import Path

from shardplan.checking.data import unchecked_rows
from shardplan.checking.preflight.data import data_findings, tokenizer_findings
from shardplan.checking.preflight.findings import Findings, Unchecked
from shardplan.checking.preflight.machine import host_memory_findings, package_findings
from shardplan.checking.preflight.output import output_findings
from shardplan.checking.preflight.weights import config_findings, weight_findings
from shardplan.checking.report import Report
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic, Diagnostics, ShardplanError
from shardplan.schemas.objectives import Diffusion
from shardplan.schemas.plan import Plan


def _findings(plan: Plan, plan_folder: Path) -> Findings:
    for part in (config_findings, weight_findings, tokenizer_findings, data_findings, output_findings):
        try:
            yield from part(plan, plan_folder)
        except ShardplanError as error:
            yield from error.diagnostics
        except OSError as error:
            message = f"cannot read {error.filename}: {error.strerror}"
            yield codes.FILE_UNREADABLE.at("", message, "check the path and its permissions")
    yield from package_findings(plan)


def with_preflight(
    report: Report, plan: Plan, plan_folder: Path, locate: Callable[[Diagnostics], Diagnostics]
) -> Report:
    """For `check`. `report` is that of the plan and its first rows."""
    diagnostics: list[Diagnostic] = []
    unchecked: list[str] = []
    for found in _findings(plan, plan_folder):
        if isinstance(found, Unchecked):
            unchecked.append(found.what)
            diagnostics += filter(None, [found.warning])
        else:
            diagnostics.append(found)
    if plan.data and not isinstance(plan.objective, Diffusion):
        unchecked += unchecked_rows(plan.data, plan_folder)
    if plan.cluster.host_memory_bytes is None and (plan.cluster.device_type == "cpu" or plan.layout.cpu_offload):
        unchecked.append("host memory")
    # The compiler knows only that weights are missing, and the preflight says which.
    knows_more = any(each.code == codes.BAD_WEIGHTS.slug for each in diagnostics)
    earlier = tuple(each for each in report.diagnostics if not (knows_more and each.code == codes.NO_WEIGHTS.slug))
    return Report(earlier, plan, tuple(dict.fromkeys(unchecked))).adding(locate(tuple(diagnostics)))


def preflight_to_run(plan: Plan, plan_folder: Path) -> Diagnostics:
    """For `run`, on each of the job's nodes."""
    found = (each.error if isinstance(each, Unchecked) else each for each in _findings(plan, plan_folder))
    return (*filter(None, found), *host_memory_findings(plan))
