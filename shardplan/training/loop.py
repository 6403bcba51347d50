"""A whole run: data, model, steps, checkpoints and export."""

import math
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import get_scheduler

from shardplan.runtime.apply import apply_plan
from shardplan.runtime.checkpoints import load_checkpoint, save_checkpoint, saved_steps
from shardplan.runtime.draws import seed_for
from shardplan.runtime.export import export_model
from shardplan.runtime.ranks import join_ranks
from shardplan.runtime.sharded import ShardedModel
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.plan import Plan
from shardplan.training.dataset import TokenizedData, data_digest, tokenize_once
from shardplan.training.forward import LossForward
from shardplan.training.order import rows_of_step, steps_in_run
from shardplan.training.output import Output
from shardplan.training.peak import describe_peak, peak_so_far
from shardplan.training.progress import show_progress
from shardplan.training.step import accumulate_gradients

_MOST_SKIPPED_IN_A_ROW = 10


def _say(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, file=sys.stderr)


def _train(sharded: ShardedModel, data: TokenizedData, output: Output, done: int, total: int) -> None:
    plan, ranks, training = sharded.plan, sharded.ranks, sharded.plan.training
    assert plan.data is not None
    forward = LossForward(sharded.module, plan.forward)
    name = "constant_with_warmup" if training.schedule.name == "constant" else training.schedule.name
    schedule = get_scheduler(name, sharded.optimizer.inner, training.schedule.warmup_steps, total)
    (rate_at, *_), peak_rate = schedule.lr_lambdas, schedule.base_lrs[0]
    skipped = 0
    with show_progress(done, total, visible=ranks.rank == 0) as show:
        for step in range(done + 1, total + 1):
            started = time.perf_counter()
            # Dropout follows the step, so a resumed run repeats it; ranks that share examples share their masks.
            torch.manual_seed(seed_for(training.seed, step, ranks.data_rank))
            rate = peak_rate * rate_at(step - 1)
            sharded.optimizer.set_learning_rate(rate)
            batch = data.batch(rows_of_step(step, training, len(data), plan.data.shuffle))
            losses = accumulate_gradients(sharded, forward, batch)
            norm = sharded.step()
            token_loss, router_loss = losses.tolist()
            metrics = {"step": step, "loss": token_loss + router_loss, "grad_norm": norm, "lr": rate}
            metrics |= {"router_loss": router_loss} if training.router_loss else {}
            metrics |= {"tokens": sum(batch.lengths), "seconds": time.perf_counter() - started}
            if ranks.rank == 0:
                output.log(metrics)
            show(metrics)

            skipped = 0 if math.isfinite(norm) else skipped + 1
            if skipped:
                _say(f"step {step} was skipped: its gradients are not finite")
            if skipped == min(_MOST_SKIPPED_IN_A_ROW, total):
                message = f"the gradients were not finite for {skipped} steps in a row"
                raise ShardplanError(codes.DIVERGED.at("train.optimizer.lr", message, "lower the learning rate"))
            # Always at the end, so that the run can be extended.
            if step == total or (training.checkpoint_every and step % training.checkpoint_every == 0):
                save_checkpoint(sharded, output.checkpoints, step)


def train(plan: Plan, plan_folder: Path) -> None:
    """Every rank calls it. It resumes from the output folder's last checkpoint."""
    assert plan.data is not None and plan.output is not None
    ranks = join_ranks(plan)
    data_file, output = (
        plan_folder / Path(plan.data.path).expanduser(),
        Output(plan_folder / Path(plan.output).expanduser()),
    )

    digest = data_digest(plan, plan_folder, data_file)
    output.claim(plan.job_id, digest)
    data = tokenize_once(plan, plan_folder, data_file, output.tokens(digest))
    total, done = steps_in_run(plan.training, len(data)), max(saved_steps(output.checkpoints), default=0)
    if output.exported_step() >= max(total, done):
        _say(f"{output.folder} is already finished; compile with more steps to extend it")
        return
    if output.exported_step() > done:
        message = f"{output.folder} holds a finished model but no longer its checkpoint, so the run cannot be extended"
        raise ShardplanError(codes.OUTPUT_IN_USE.at("output", message, "choose another output folder"))
    _say(f"{len(data)} examples, {data.cut} cut to {plan.training.max_length} tokens, {data.unlabelled} with no label")

    before_model = peak_so_far(ranks.device)
    sharded = apply_plan(plan, plan_folder)
    if done:
        load_checkpoint(sharded, output.checkpoints, done)
        _say(f"resuming after step {done}")
    if ranks.rank == 0:
        output.keep_metrics_through(done)
    _train(sharded, data, output, done, total)
    _say(describe_peak(plan, ranks.device, before_model))
    export_model(sharded, output.model, plan_folder)
    if ranks.rank == 0:
        output.record_export(max(total, done))
    _say(f"saved {output.model}")
