"""A whole run: data, model, steps, checkpoints and export."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from pathlib import Path

import torch
from torch import nn

from shardplan.data.order import Order
from shardplan.files.checkpoint_folders import best_of, complete_checkpoints
from shardplan.files.paths import under
from shardplan.runtime.apply import apply_plan
from shardplan.runtime.cpu.malloc import keeping_freed_memory, resident_limit
from shardplan.runtime.parallel.control import on_first_rank, say
from shardplan.runtime.parallel.ranks import join_ranks
from shardplan.runtime.saving.checkpoints import latest_sound, require_base_weights, restore
from shardplan.runtime.saving.export import export_model
from shardplan.schemas.objectives import WithReference
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.training import Epochs
from shardplan.schemas.runs import Progress, Results
from shardplan.training.device_checks import check_devices
from shardplan.training.early_stopping import describe_stop, is_out_of_patience
from shardplan.training.kernels.flash_versions import flash_attention
from shardplan.training.objectives import open_prepared
from shardplan.training.output import Output
from shardplan.training.preparation import describe, prepare_run
from shardplan.training.reference import with_references
from shardplan.training.shared_output import locked_for_all
from shardplan.training.step_loop import RunData, StepLoop
from shardplan.training.trackers.peak import describe_peak, peak_so_far

Watch = Callable[[nn.Module], AbstractContextManager[object]]
"""Wraps the steps, during which the module is called again and again."""


def _open_data(plan: Plan, plan_folder: Path, output: Output, device: torch.device) -> tuple[Plan, RunData]:
    """The first rank prepares it, before any weight loads. The plan comes back with what the data needs of it."""
    prepared = on_first_rank(lambda: prepare_run(plan, plan_folder, output))
    for line in describe(prepared):
        say(line)
    used = prepared.plan
    examples, held_out = open_prepared(used, plan_folder, prepared.data, output.tokens, device)
    if held_out is not None and used.data and used.data.held_out:
        say(f"{len(held_out):,} of them are held out for evaluation")
    return used, RunData(examples, prepared.digest, Order(used, examples), held_out, prepared.data[-1].digest)


def _name_the_best(output: Output) -> None:
    best = best_of(complete_checkpoints(output.checkpoints))
    if best and (results := best.record.results):
        say(
            f"the lowest eval_loss is {results.eval_loss:.4f}, at step {best.step}: `shardplan export --best` writes it"
        )


def train(plan: Plan, plan_folder: Path, watch: Watch = nullcontext) -> int:
    """Every rank calls it. It resumes from the last checkpoint. Returns the signal that stopped it early, or 0."""
    assert plan.output is not None
    ranks = join_ranks(plan)
    device = ranks.device
    output = Output(under(plan_folder, plan.output))
    with locked_for_all(output), ExitStack() as undo:
        plan, data = _open_data(plan, plan_folder, output, device)
        done, exported = on_first_rank(lambda: (output.latest_progress(), output.exported_step()))
        if exported >= data.order.total_steps(done):
            say(f"{output.folder} is already finished at step {exported}; compile with more steps to extend it")
            return 0
        ends_early = partial(is_out_of_patience, plan.training.patience, eval_data=data.held_out_digest)
        if exported >= done.step and ends_early(latest := on_first_rank(output.latest_results)):
            say(f"{output.folder} has already {describe_stop(latest)}; raise train.patience to extend it")
            return 0
        on_first_rank(lambda: output.require_resumable(done, data.order.is_past_the_end(done)))
        saved = latest_sound(output.checkpoints, plan.job_id)
        done = saved.checkpoint.record.progress if saved else Progress()
        results = (saved and saved.checkpoint.record.results) or Results(step=done.step, has_learnt=done.step > 0)
        last_step, schedule = data.order.total_steps(done), plan.training.schedule
        if (schedule.warmup_steps or schedule.warmup_ratio) and not schedule.warmup_in(last_step):
            say("the run has one step, so it goes without its warm-up")
        # With `steps`, the plan has this warning.
        if isinstance(plan.training.length, Epochs) and (misfit := schedule.misfit_in(last_step)):
            say(f"warning: {misfit}")

        has_steps_left = done.step < last_step and not ends_early(results)
        run_tokens = data.order.estimated_tokens()
        plan = check_devices(plan, plan_folder, ranks, run_tokens)
        before_model = peak_so_far(device)
        most_resident = resident_limit(plan.memory)
        sharded = apply_plan(plan, plan_folder, run_tokens=run_tokens)
        if plan.backend.keeps_freed_memory:
            undo.enter_context(keeping_freed_memory(most_resident))
        if isinstance(plan.objective, WithReference) and has_steps_left:
            if saved:
                require_base_weights(saved.checkpoint, sharded.base_weights)
            with watch(sharded.module), flash_attention(plan.forward.flash_version):
                data = with_references(sharded, plan_folder, output, data, is_resumed=saved is not None)
        if saved:
            restore(sharded, saved)
            say(f"resuming after step {done.step}")
        if has_steps_left:
            steps = StepLoop(sharded, data, done, results, last_step)
            with watch(sharded.module), flash_attention(plan.forward.flash_version):
                if stopped_by := steps.run(output):
                    return stopped_by
            results = steps.results
        if results.step < last_step:
            say(describe_stop(results))
        say(describe_peak(plan, device, before_model))
        export_model(sharded, output.model, plan_folder, results)
        on_first_rank(lambda: output.record_export(results.step))
        if plan.training.keep_best:
            on_first_rank(lambda: _name_the_best(output))
    say(f"saved {output.model}")
    return 0
