"""Tells a run that learns from one that has diverged, or has never changed a weight."""

import math
from collections.abc import Mapping

from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.objectives import Dpo, Orpo, Reward, Scoring, Sft, SimPo
from shardplan.schemas.plan import Plan
from shardplan.schemas.runs import Results

_MOST_SKIPPED_IN_A_ROW = 10
_MOST_BAD_IN_A_ROW = 100
# A loss has spiked if it is this many times the run's usual one, and also worse than any batch explains.
_TIMES_THE_USUAL = 3
# After a spike a model often settles far above where it was, so it must come back to this many times the usual loss.
_TIMES_WHEN_RECOVERED = 1.25
# A pair's loss is about the margin by which it is the wrong way round.
_HIGHEST_PAIR_LOSS = 100
_NOT_FINITE = "the gradients were not finite"


def _highest_explained_loss(plan: Plan) -> float:
    """A cross-entropy is held against that of an even guess. A squared error has no such scale."""
    objective = plan.objective
    if isinstance(objective, Sft):
        return 1.2 * max(math.log(plan.model.vocab_size), 10)
    if isinstance(objective, Orpo | SimPo | Reward) or (isinstance(objective, Dpo) and objective.loss == "sigmoid"):
        return _HIGHEST_PAIR_LOSS
    return 12 if isinstance(objective, Scoring) and objective.outputs > 1 else 1e6


class Health:
    """A step is sound if the weights that it began with gave finite gradients and a sane loss."""

    def __init__(self, plan: Plan, so_far: Results) -> None:
        self.first_loss, self.has_learnt, self.has_spiked = so_far.first_loss, so_far.has_learnt, so_far.has_spiked
        self._highest_explained = _highest_explained_loss(plan)
        self._had_a_rate = False
        self._sound_steps, self._sound_losses = 0, 0.0
        self._problems: list[str] = []
        """Of the latest steps, back to the last sound one."""

    def loss_problem(self, loss: float, earlier: float = 0.0) -> str | None:
        """`earlier` is what the same examples gave in a sound step."""
        if not math.isfinite(loss):
            return "the loss was not finite"
        if self.first_loss is None:
            return None
        usual = max(self.first_loss, earlier, self._sound_losses / max(self._sound_steps, 1))
        limit = max(_TIMES_THE_USUAL * usual, self._highest_explained)
        if loss > (_TIMES_WHEN_RECOVERED * usual if self.has_spiked else limit):
            return f"the loss rose from {usual:.3g} to {loss:.3g}"
        return None

    def is_sound(self, metrics: Mapping[str, float]) -> bool:
        """Takes note of a step."""
        loss, norm = metrics["loss"], metrics["grad_norm"]
        if not self.first_loss and math.isfinite(loss):
            self.first_loss = loss
        problem: str | None = _NOT_FINITE
        if math.isfinite(norm):
            problem = self.loss_problem(loss)
            self.has_spiked = problem is not None
        if problem:
            self._problems.append(problem)
        else:
            self._problems.clear()
            self._sound_steps += 1
            self._sound_losses += loss
        self._had_a_rate |= metrics["lr"] > 0
        self.has_learnt |= metrics["lr"] > 0 and 0 < norm < math.inf
        return problem is None

    def _streak(self) -> str:
        count = len(self._problems)
        return self._problems[-1] + (f" for {count} steps in a row" if count > 1 else "")

    @property
    def divergence(self) -> str | None:
        """Why it is no use going on."""
        all_skipped = self._problems[-_MOST_SKIPPED_IN_A_ROW:].count(_NOT_FINITE) == _MOST_SKIPPED_IN_A_ROW
        return self._streak() if all_skipped or len(self._problems) >= _MOST_BAD_IN_A_ROW else None

    def mostly_bad(self, steps: int) -> str | None:
        """For a run that is too short for `divergence`: its last steps were bad, and more than half of all."""
        return self._streak() if 2 * len(self._problems) > steps else None

    def learnt_nothing(self) -> ShardplanError:
        if self._had_a_rate:
            message = "the run learnt nothing: no step with a learning rate above 0 had a usable gradient"
            hint = "check the labels with `shardplan preview`, and that the adapter does not start as all zeros"
            return ShardplanError(codes.LEARNT_NOTHING.at("train", message, hint))
        return zero_rate()


def zero_rate() -> ShardplanError:
    message = "the learning rate is 0 in every step, so nothing is learnt"
    return ShardplanError(codes.LEARNT_NOTHING.at("train.optimizer.lr", message, "set it above 0, or leave it out"))


def diverged(problem: str, kept_step: int) -> ShardplanError:
    hint = "lower the learning rate"
    if kept_step:
        hint += f", with a new output folder; `shardplan export` still has the checkpoint of step {kept_step}"
    return ShardplanError(codes.DIVERGED.at("train.optimizer.lr", f"the run diverged: {problem}", hint))
