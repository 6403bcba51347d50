"""Compares a sharded run with the single-process reference, gradient by gradient."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist

from shardplan.runtime.quiet import quietly
from shardplan.schemas.base import Frozen
from shardplan.schemas.plan import Plan
from shardplan.schemas.precision import Precision
from shardplan.verification.objectives import objective_case
from shardplan.verification.plain_run import run_plain
from shardplan.verification.sharded_run import run_sharded
from shardplan.verification.trace import Trace

TOLERANCE = 1e-4
# A gradient that is zero but for rounding, such as a key bias's, is compared with this share of the total norm.
_SMALLEST_SHARE = 1e-3
# Storing an updated weight rounds it by about 1e-7 of its size, however small the update.
_WEIGHT_ROUNDING = 1e-6
# In a lower precision, a gradient may be this many times as far from fp32's as the stock model's is.
_TIMES_STOCK_ERROR = 3
# There, rounding alone gives a gradient about this share of the total norm.
_SMALLEST_ROUNDED_SHARE = 1e-2


class Difference(Frozen):
    name: str
    quantity: str
    """gradient, update, loss, a norm, or optimizer: the update of the job's own optimizer."""
    error: float
    """Relative, and the worst over all steps."""
    from_step: int | None = None
    """The first step that exceeds the tolerance. If no gradient does at step 1, suspect amplified rounding."""
    precision: Precision = "fp32"
    """Of the sharded run. The reference is always in fp32."""
    limit: float = TOLERANCE

    @property
    def ok(self) -> bool:
        return self.error <= self.limit


def relative_error(found: torch.Tensor | None, expected: torch.Tensor | None, floor: float) -> float:
    found, expected = (torch.zeros(()) if each is None else each.double() for each in (found, expected))
    error = (found - expected).norm() / max(expected.norm().item(), floor, 1e-30)
    return float(error.nan_to_num(nan=1e30, posinf=1e30))


def _over_steps(name: str, quantity: str, errors: Sequence[float]) -> Difference:
    failing = (step for step, error in enumerate(errors, start=1) if error > TOLERANCE)
    return Difference(name=name, quantity=quantity, error=max(errors), from_step=next(failing, None))


def differences(sharded: Trace, plain: Trace) -> list[Difference]:
    found = []
    floors = [_SMALLEST_SHARE * numbers["2-norm"] for numbers in plain.numbers]
    for name, start in plain.start.items():
        steps = zip(sharded.gradients, plain.gradients, floors, strict=True)
        errors = [relative_error(ours.get(name), theirs.get(name), floor) for ours, theirs, floor in steps]
        found.append(_over_steps(name, "gradient", errors))
        floor = start.norm().item() * _WEIGHT_ROUNDING / TOLERANCE
        update_error = relative_error(sharded.end[name] - start, plain.end[name] - start, floor)
        found.append(Difference(name=name, quantity="update", error=update_error))
    for quantity in plain.numbers[0]:
        pairs = zip(sharded.numbers, plain.numbers, strict=True)
        errors = [
            relative_error(torch.tensor(ours[quantity]), torch.tensor(theirs[quantity]), 0) for ours, theirs in pairs
        ]
        found.append(_over_steps("(all)", quantity, errors))
    return found


def rounded_differences(sharded: Trace, stock: Trace, exact: Trace, precision: Precision) -> list[Difference]:
    """Of the first step's gradients, each with a limit from what the stock model achieves in that precision."""
    floor = _SMALLEST_ROUNDED_SHARE * exact.numbers[0]["2-norm"]
    ours, theirs = (
        {name: relative_error(run.gradients[0].get(name), exact.gradients[0].get(name), floor) for name in exact.start}
        for run in (sharded, stock)
    )
    # A small tensor's error is a matter of luck, so none is held to less than the usual one.
    usual = statistics.median([each for each in theirs.values() if each > 0] or [TOLERANCE])
    limits = {name: _TIMES_STOCK_ERROR * max(error, usual) for name, error in theirs.items()}
    return [
        Difference(name=name, quantity="gradient", error=error, precision=precision, limit=limits[name])
        for name, error in ours.items()
    ]


def compare_case(plan: Plan, folder: Path) -> list[Difference] | None:
    """A collective. Only the first rank runs the reference, and only it gets a result."""
    case = objective_case(plan)
    if plan.precision != "fp32":
        case = replace(case, steps=case.steps[:1])  # later steps would amplify the rounding
    with quietly():
        sharded = run_sharded(plan, folder, case.steps)
        if dist.get_rank() > 0:
            return None
        exact = run_plain(plan, folder, case, sharded.start)
        if plan.precision == "fp32":
            return differences(sharded, exact)
        stock = run_plain(plan, folder, case, sharded.start, is_rounded=True)
        return rounded_differences(sharded, stock, exact, plan.precision)
