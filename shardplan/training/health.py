"""Tells a run that learns from one that has diverged, or has never changed a weight."""

import math
from collections.abc import Mapping

from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.objectives import Sft
from shardplan.schemas.plan import Plan

_MOST_BAD_IN_A_ROW = 10
# A loss is past what a hard batch explains if it is this many times the first, and that many times log(vocabulary),
# which is the cost of guessing every token evenly.
_TIMES_THE_FIRST_LOSS, _TIMES_GUESSING = 4, 1.5
LARGEST_SANE_WEIGHT = 1e6
"""Norms bound the loss, so that it can look sane while the weights have blown up."""


class Health:
    """A step is sound if the weights that it began with gave finite gradients and a sane loss."""

    def __init__(self, plan: Plan, first_loss: float | None, has_learnt: bool) -> None:
        self.first_loss = first_loss
        self._guessing = math.log(plan.model.vocab_size) if isinstance(plan.objective, Sft) else math.inf
        self.has_learnt = has_learnt
        self._had_a_rate = False
        self._problems: list[str] = []
        """Of the latest steps, back to the last sound one."""

    def _loss_problem(self, loss: float) -> str | None:
        if not math.isfinite(loss):
            return "the loss was not finite"
        first = self.first_loss
        if first is not None and loss > max(_TIMES_THE_FIRST_LOSS * first, _TIMES_GUESSING * self._guessing):
            return f"the loss rose from {first:.3g} to {loss:.3g}"
        return None

    def is_sound(self, metrics: Mapping[str, float]) -> bool:
        """Takes note of a step."""
        loss, norm = metrics["loss"], metrics["grad_norm"]
        if self.first_loss is None and math.isfinite(loss):
            self.first_loss = loss
        problem = self._loss_problem(loss) if math.isfinite(norm) else "the gradients were not finite"
        self._problems = [*self._problems, problem] if problem else []
        self._had_a_rate |= metrics["lr"] > 0
        self.has_learnt |= metrics["lr"] > 0 and 0 < norm < math.inf
        return problem is None

    def _streak(self, steps: int) -> str | None:
        count = len(self._problems)
        if count < steps:
            return None
        return self._problems[-1] + (f" for {count} steps in a row" if count > 1 else "")

    @property
    def divergence(self) -> str | None:
        """Why it is no use going on."""
        return self._streak(_MOST_BAD_IN_A_ROW)

    def final_problem(self, loss_now: float | None) -> str | None:
        """Why the weights should not be kept. `loss_now` is theirs on examples of the last sound step, if any was."""
        if loss_now is None:
            return self._streak(1)
        # One bad step may be the fault of its batch.
        problem = self._loss_problem(loss_now)
        return self._streak(2) or (problem and f"after the last update, {problem}")

    def require_learning(self) -> None:
        if self.has_learnt:
            return
        if self._had_a_rate:
            message = "the run learnt nothing: no step with a learning rate above 0 had a usable gradient"
            hint = "check the labels with `shardplan preview`, and that the adapter does not start as all zeros"
            raise ShardplanError(codes.LEARNT_NOTHING.at("train", message, hint))
        raise zero_rate()


def zero_rate() -> ShardplanError:
    message = "the learning rate is 0 in every step, so nothing is learnt"
    return ShardplanError(codes.LEARNT_NOTHING.at("train.optimizer.lr", message, "set it above 0, or leave it out"))


def diverged(problem: str, kept_step: int) -> ShardplanError:
    hint = "lower the learning rate"
    if kept_step:
        hint += f", with a new output folder; `shardplan export` still has the checkpoint of step {kept_step}"
    return ShardplanError(codes.DIVERGED.at("train.optimizer.lr", f"the run diverged: {problem}", hint))
