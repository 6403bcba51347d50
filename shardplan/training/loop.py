"""A whole run: data, model, steps, checkpoints and export."""

import math
import signal
import sys
import time
from pathlib import Path
from typing import Any

import torch.distributed as dist

from shardplan.data.examples import ExampleSource, StepBatch
from shardplan.data.order import Order
from shardplan.files.durable import sync
from shardplan.files.paths import under
from shardplan.files.step_folders import step_folders
from shardplan.runtime.apply import apply_plan
from shardplan.runtime.cpu.malloc import keep_freed_memory
from shardplan.runtime.parallel.control import largest, on_first_rank
from shardplan.runtime.parallel.ranks import join_ranks
from shardplan.runtime.saving.checkpoints import load_checkpoint, save_checkpoint, saved_progress
from shardplan.runtime.saving.export import export_model
from shardplan.runtime.sharded import ShardedModel
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.plan import Plan
from shardplan.schemas.runs import Progress
from shardplan.schemas.spec.train import Interval
from shardplan.training.evaluation import evaluate
from shardplan.training.objectives import objective_for, open_prepared
from shardplan.training.objectives.interface import TrainingObjective
from shardplan.training.output import Output, in_use
from shardplan.training.preparation import Prepared, describe, prepare_run
from shardplan.training.shared_output import locked_for_all
from shardplan.training.step import accumulate_gradients
from shardplan.training.stop import stop_requests
from shardplan.training.trackers.metrics import Metrics
from shardplan.training.trackers.peak import describe_peak, peak_so_far
from shardplan.training.trackers.reporting import reporting

_MOST_SKIPPED_IN_A_ROW = 10


def _say(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, file=sys.stderr)


def _take_step(sharded: ShardedModel, objective: TrainingObjective, batch: StepBatch[Any]) -> dict[str, float]:
    losses = accumulate_gradients(sharded, objective, batch)
    norm = sharded.step()
    objective_loss, router_loss = losses.tolist()
    metrics = {"loss": objective_loss + router_loss, "grad_norm": norm, "tokens": sum(batch.lengths)}
    return metrics | ({"router_loss": router_loss} if sharded.plan.training.router_loss else {})


def _count_skipped(skipped: int, metrics: Metrics, total: int) -> int:
    """The number of consecutive steps with no update, including this one. Raises if there are too many."""
    if math.isfinite(metrics["grad_norm"]):
        return 0
    _say(f"step {metrics['step']} was skipped: its gradients are not finite")
    if skipped + 1 == min(_MOST_SKIPPED_IN_A_ROW, total):
        message = f"the gradients were not finite for {skipped + 1} steps in a row"
        raise ShardplanError(codes.DIVERGED.at("train.optimizer.lr", message, "lower the learning rate"))
    return skipped + 1


def _train(
    sharded: ShardedModel,
    data: ExampleSource,
    order: Order,
    held_out: ExampleSource | None,
    output: Output,
    done: Progress,
    last_step: int,
) -> int:
    """Returns the signal that stopped it early, or 0."""
    training = sharded.plan.training
    objective = objective_for(sharded)
    cursor = done.examples
    skipped = 0

    def is_due(every: Interval | None) -> bool:
        if every == "epoch":
            return step == last_step or order.completes_an_epoch(positions)
        return step == last_step or (every is not None and step % every == 0)

    with stop_requests() as requested, reporting(sharded, output, done.step, last_step) as report:
        for step in range(done.step + 1, last_step + 1):
            started = time.perf_counter()
            rate = sharded.begin_step(step, last_step)
            positions = order.step_at(cursor)
            batch = data.batch(order.examples_at(positions), positions.start)
            metrics = {"step": step, **_take_step(sharded, objective, batch)}
            cursor = positions.stop
            stopped_by = largest(requested())
            metrics |= {"seconds": time.perf_counter() - started, "lr": rate, "epoch": cursor / len(data)}
            if held_out is not None and is_due(training.eval_every):
                metrics["eval_loss"] = evaluate(sharded, objective, held_out)
            report(metrics, batch.lengths)
            skipped = _count_skipped(skipped, metrics, last_step)
            # Also at the end, so that the run can be extended.
            if stopped_by or is_due(training.checkpoint_every):
                on_first_rank(lambda: sync(output.metrics))
                save_checkpoint(sharded, output.checkpoints, step, cursor)
            if stopped_by:
                _say(f"{signal.Signals(stopped_by).name}: saved after step {step}; run the plan again to resume")
                return stopped_by
    return 0


def _prepare(plan: Plan, plan_folder: Path, output: Output) -> tuple[Prepared, Progress, int]:
    """Runs on the first rank before any weight loads. Returns the data, the saved progress and the exported step."""
    prepared = prepare_run(plan, plan_folder, output)
    for line in describe(prepared):
        _say(line)
    done = saved_progress(output.checkpoints)
    for folder in step_folders(output.checkpoints):
        if folder.name == f"step-{done.step}":
            break
        _say(f"{folder} is incomplete, and is passed over")
    return prepared, done, output.exported_step()


def train(plan: Plan, plan_folder: Path) -> int:
    """Every rank calls it. It resumes from the last checkpoint. Returns the signal that stopped it early, or 0."""
    assert plan.output is not None
    device = join_ranks(plan).device
    output = Output(under(plan_folder, plan.output))
    with locked_for_all(output):
        prepared, done, exported = on_first_rank(lambda: _prepare(plan, plan_folder, output))
        plan = prepared.plan
        data, held_out = open_prepared(plan, plan_folder, prepared.data, output.tokens, device)
        if held_out is not None and plan.data and plan.data.eval and plan.data.eval.fraction:
            _say(f"{len(held_out):,} of them are held out for evaluation")
        order = Order(plan, data)
        last_step = order.total_steps(done)
        if exported >= last_step:
            _say(f"{output.folder} is already finished at step {exported}; compile with more steps to extend it")
            return 0
        if order.is_past_the_end(done):
            message = f"{output.folder} has a checkpoint at step {done.step}, past the end of this plan"
            raise in_use(message, "lengthen the run, or choose another folder")
        if exported > done.step:
            raise in_use(f"{output.folder} holds a finished model but no longer its checkpoint, so it cannot go on")

        before_model = peak_so_far(device)
        sharded = apply_plan(plan, plan_folder, run_tokens=order.estimated_tokens())
        if load_checkpoint(sharded, output.checkpoints).step:
            _say(f"resuming after step {done.step}")
        if plan.backend.keeps_freed_memory:
            keep_freed_memory()
        if stopped_by := _train(sharded, data, order, held_out, output, done, last_step):
            return stopped_by
        _say(describe_peak(plan, device, before_model))
        export_model(sharded, output.model, plan_folder)
        on_first_rank(lambda: output.record_export(last_step))
    _say(f"saved {output.model}")
    return 0
