"""Compares a sharded run with the single-process reference, gradient by gradient."""

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.distributed as dist

from shardplan.runtime.quiet import quietly
from shardplan.schemas.base import Frozen
from shardplan.schemas.plan import Plan
from shardplan.verification.objectives import objective_case
from shardplan.verification.plain_run import run_plain
from shardplan.verification.sharded_run import run_sharded
from shardplan.verification.trace import Trace

TOLERANCE = 1e-4
# A gradient that is zero but for rounding, such as a key bias's, is compared with this share of the total norm.
_SMALLEST_SHARE = 1e-3
# Storing an updated weight rounds it by about 1e-7 of its size, however small the update.
_WEIGHT_ROUNDING = 1e-6


class Difference(Frozen):
    name: str
    quantity: str
    """gradient, update, loss or a norm."""
    error: float
    """Relative, and the worst over all steps."""
    from_step: int | None = None
    """The first step that exceeds the tolerance. If no gradient does at step 1, suspect amplified rounding."""

    @property
    def ok(self) -> bool:
        return self.error <= TOLERANCE


def _relative(found: torch.Tensor | None, expected: torch.Tensor | None, floor: float) -> float:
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
        errors = [_relative(ours.get(name), theirs.get(name), floor) for ours, theirs, floor in steps]
        found.append(_over_steps(name, "gradient", errors))
        floor = start.norm().item() * _WEIGHT_ROUNDING / TOLERANCE
        update_error = _relative(sharded.end[name] - start, plain.end[name] - start, floor)
        found.append(Difference(name=name, quantity="update", error=update_error))
    for quantity in plain.numbers[0]:
        pairs = zip(sharded.numbers, plain.numbers, strict=True)
        errors = [_relative(torch.tensor(ours[quantity]), torch.tensor(theirs[quantity]), 0) for ours, theirs in pairs]
        found.append(_over_steps("(all)", quantity, errors))
    return found


def compare_case(plan: Plan, folder: Path) -> list[Difference] | None:
    """A collective. Only the first rank runs the reference, and only it gets a result."""
    case = objective_case(plan)
    with quietly():
        sharded = run_sharded(plan, folder, case.steps)
        if dist.get_rank() > 0:
            return None
        return differences(sharded, run_plain(plan, folder, case, sharded.start))
