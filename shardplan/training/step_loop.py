"""The steps of a run, from where it stands to its end, the end of its patience or a signal."""

import math
import signal
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

from shardplan.data.examples import ExampleSource, StepBatch
from shardplan.data.order import Order
from shardplan.runtime.parallel.control import largest, on_first_rank, say
from shardplan.runtime.sharded import ShardedModel
from shardplan.schemas.runs import Progress, Results
from shardplan.schemas.spec.train import Interval
from shardplan.training.checkpointing import Checkpointing, checkpointing
from shardplan.training.early_stopping import after_evaluation, is_out_of_patience
from shardplan.training.evaluation import evaluate, measure
from shardplan.training.health import Health, diverged
from shardplan.training.objectives import objective_for
from shardplan.training.output import Output
from shardplan.training.step import PreparedStep, accumulate_gradients, prepare_step
from shardplan.training.stop import stop_requests
from shardplan.training.trackers.reporting import reporting
from shardplan.training.trackers.rewards import reward_metrics

_EXAMPLES_TRIED_AGAIN = 4


@dataclass(frozen=True)
class RunData:
    examples: ExampleSource
    digest: str
    order: Order
    held_out: ExampleSource | None
    held_out_digest: str


def _if_finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


class StepLoop:
    """Every method is a collective."""

    def __init__(self, sharded: ShardedModel, data: RunData, done: Progress, results: Results, last_step: int) -> None:
        self._sharded, self._data, self._last_step = sharded, data, last_step
        self._objective = objective_for(sharded)
        self._health = Health(sharded.plan, results)
        self._last_sound = range(max(done.examples - 1, 0), done.examples)
        self._last_sound_loss = 0.0 if results.has_spiked else results.loss or 0.0
        self._upcoming: tuple[range, PreparedStep] | None = None
        self.progress, self.results = done, results

    def _batch(self, positions: range) -> StepBatch[Any]:
        return self._data.examples.batch(self._data.order.examples_at(positions), positions.start)

    def _prepare(self, examples_done: int) -> tuple[range, PreparedStep]:
        positions = self._data.order.step_at(examples_done)
        return positions, prepare_step(self._sharded, self._objective, self._batch(positions))

    def _update(self, step: int) -> tuple[range, StepBatch[Any], dict[str, float]]:
        """Waits for the device once, for the gradient norm. The losses have arrived by then."""
        positions, prepared = self._upcoming or self._prepare(self.progress.examples)
        losses = accumulate_gradients(self._sharded, self._objective, prepared).to("cpu", non_blocking=True)
        rewards = prepared.rewards.of_all_ranks().to("cpu", non_blocking=True)
        self._upcoming = self._prepare(positions.stop) if step < self._last_step else None
        norm = self._sharded.step()
        objective_loss, router_loss = losses.tolist()
        metrics = {"loss": objective_loss + router_loss, "grad_norm": norm, "tokens": sum(prepared.batch.lengths)}
        if self._sharded.plan.training.router_loss:
            metrics["router_loss"] = router_loss
        return positions, prepared.batch, metrics | reward_metrics(rewards)

    def _is_due(self, every: Interval | None, step: int, positions: range) -> bool:
        if every is None:
            return False
        if isinstance(every, int):
            return step % every == 0
        return self._data.order.completes_a_part(positions, parts=1 if every == "epoch" else every.per_epoch)

    def _is_out_of_patience(self) -> bool:
        return is_out_of_patience(self._sharded.plan.training.patience, self.results, self._data.held_out_digest)

    def _is_over(self) -> bool:
        return self.progress.step == self._last_step or self._is_out_of_patience()

    def _problem_now(self) -> str | None:
        """No later step will show what the last update did, so a few examples of the last sound step are run again."""
        # A loss that must have come back is compared with the step's own, and so is taken on all of it.
        sizes = (len(self._last_sound),) if self._health.has_spiked else (_EXAMPLES_TRIED_AGAIN, len(self._last_sound))
        batches = (self._batch(self._last_sound[:size]) for size in sizes if self._last_sound)
        if (batch := next((each for each in batches if each.label_count), None)) is None:
            return None
        loss = measure(self._sharded, self._objective, [batch])["loss"]
        return self._health.loss_problem(loss, self._last_sound_loss)

    def _finish(self, saving: Checkpointing) -> None:
        """Saves at the end too, so that the run can be extended. Raises if it has diverged or learnt nothing."""
        health, problem = self._health, self._problem_now()
        if self._is_over():
            if problem := health.divergence or health.mostly_bad(self.progress.step) or problem:
                raise diverged(problem, saving.give_up())
            if not health.has_learnt:
                saving.give_up()
                raise health.learnt_nothing()
        elif health.divergence:
            # Skipped steps leave the weights as they were, and those may be worth keeping.
            if problem is None and health.has_learnt:
                saving.save_now(self.progress, self.results)
            raise diverged(health.divergence, saving.give_up())
        # A run that is stopped in a spike may yet recover.
        saving.save_now(self.progress, self.results, is_sound=problem is None)

    def run(self, output: Output) -> int:
        """Returns the signal that stopped it early, or 0."""
        sharded, data, health, last_step = self._sharded, self._data, self._health, self._last_step
        training, first_step = sharded.plan.training, self.progress.step + 1
        with (
            stop_requests() as requested,
            reporting(sharded, output, self.progress.step, last_step, self._is_out_of_patience) as report,
            checkpointing(sharded, output, last_step - self.progress.step) as saving,
        ):
            for step in range(first_step, last_step + 1):
                started = time.perf_counter()
                rate = sharded.begin_step(step, last_step)
                positions, batch, measured = self._update(step)
                metrics = {"step": step, **measured}
                stopped_by = largest(requested())
                seconds = time.perf_counter() - started
                metrics |= {"seconds": seconds, "lr": rate, "epoch": positions.stop / data.order.epoch}
                is_sound = health.is_sound(metrics)
                saving.judge(is_sound)
                if is_sound and batch.label_count:
                    self._last_sound, self._last_sound_loss = positions, metrics["loss"]
                is_evaluation_due = self._is_due(training.eval_every, step, positions)
                if data.held_out is not None and (is_evaluation_due or step == last_step):
                    metrics |= evaluate(sharded, self._objective, data.held_out)
                report(metrics, [length for each in batch.sequence_lengths for length in each])
                self._record(step, positions, metrics, is_evaluation_due)
                if stopped_by or self._is_over() or health.divergence:
                    break
                is_due = self._is_due(training.checkpoint_every, step, positions)
                saving.after_step(self.progress, self.results, is_sound, is_due)
                # An evaluation has judged these very weights, so they need not wait for the next step.
                if "eval_loss" in metrics and health.loss_problem(metrics["eval_loss"]) is None:
                    saving.judge(is_sound=True)
            self._finish(saving)
        if stopped_by:
            say(f"{signal.Signals(stopped_by).name}: saved after step {step}; run the plan again to resume")
        return stopped_by

    def _record(self, step: int, positions: range, metrics: dict[str, float], was_evaluation_due: bool) -> None:
        if not math.isfinite(metrics["grad_norm"]):
            say(f"step {step} was skipped: its gradients are not finite")
        eval_loss = _if_finite(metrics.get("eval_loss", math.nan))
        plateau = self.results.plateau
        # The extra evaluation at a run's end does not count, so that an extended run stops where a longer one would.
        if was_evaluation_due:
            # One rank compares the losses, so that rounding cannot make the ranks stop at different steps.
            plateau = on_first_rank(partial(after_evaluation, plateau, eval_loss, self._data.held_out_digest))
        self.progress = Progress(step=step, examples=positions.stop)
        self.results = Results(
            step=step,
            has_learnt=self._health.has_learnt,
            has_spiked=self._health.has_spiked,
            first_loss=self._health.first_loss,
            loss=_if_finite(metrics["loss"]),
            eval_loss=eval_loss,
            eval_data=None if eval_loss is None else self._data.held_out_digest,
            plateau=plateau,
        )
