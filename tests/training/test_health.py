"""A run that learnt nothing does not say "saved", and which checkpoints a run keeps."""

import os
import signal
import threading
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from shardplan import ShardplanError
from shardplan.files.starter_spec import starting_spec
from shardplan.runtime.compat.torch import local
from shardplan.runtime.saving.checkpoint_writer import CheckpointWriter
from shardplan.schemas.spec import Cluster
from shardplan.training import checkpointing, step_loop
from shardplan.training.export import export_checkpoint
from tests.commands import command
from tests.jobs import LORA, id_rows, save_model, write_rows
from tests.runs import assert_same_run, column, exported, run_plan, write_project
from tests.training.test_loop import after_gradients, poison, run, saved

pytestmark = pytest.mark.usefixtures("one_process")


@pytest.fixture
def project(tmp_path):
    return write_project(tmp_path)


def assert_nothing_saved(project, problem, **settings):
    with pytest.raises(ShardplanError, match=problem):
        run(project, **settings)
    assert not (project / "out" / "model").exists()


@pytest.mark.parametrize(
    ("lr", "steps", "adapter"),
    [(1e12, 8, None), (1e12, 1, None), (1e30, 1, None), (100, 3, None), (1e12, 8, LORA), (1e12, 1, LORA)],
)
def test_a_rate_that_is_far_too_high(project, lr, steps, adapter):
    settings = {"optimizer": {"lr": lr}, "steps": steps, "checkpoint_every": 1, "adapter": adapter}
    assert_nothing_saved(project, "diverged", **settings)
    assert not list(project.glob(f"out/checkpoints/*step-{steps}*"))


def blow_up(at):
    def action(step, sharded):
        if step == at:
            local(sharded.trainable["lm_head.weight"]).detach().mul_(1e4)

    return after_gradients(action)


@pytest.mark.parametrize("background", [True, False])
@pytest.mark.parametrize("steps", [3, 4, 12])
def test_bad_weights_never_push_out_a_good_checkpoint(project, steps, background):
    settings = {"checkpoint_every": 1, "keep_checkpoints": 1, "background_checkpoints": background}
    with blow_up(at=3):
        assert_nothing_saved(project, "loss rose from .* checkpoint of step 2", steps=steps, **settings)
    assert saved(project / "out") == ["step-2"]
    assert_same_run(run(project), run(project, output="whole"))


def scripted(losses):
    """Steps report these losses, and so does the last trial of the weights."""
    update, remaining = step_loop.StepLoop._update, iter(losses)

    def with_next_loss(*given):
        *others, metrics = update(*given)
        return *others, metrics | {"loss": next(remaining)}

    patched = mock.patch.object(step_loop.StepLoop, "_update", with_next_loss)
    with ExitStack() as stack:
        stack.enter_context(patched)
        stack.enter_context(mock.patch.object(step_loop, "measure", return_value={"loss": losses[-1]}))
        return stack.pop_all()


def test_a_loss_that_spikes_and_settles_high_has_diverged_and_one_that_comes_back_has_not(project):
    with scripted([4.5, 4.4, 4.3, 4.2, 72, 16, 8, 7]):
        assert_nothing_saved(project, "rose from 4.5 to 7", steps=8, checkpoint_every=1, keep_checkpoints=1)
    assert saved(project / "out") == ["step-3"]
    with scripted([4.5, 4.4, 72, 16, 8, 5]):
        assert saved(run(project, steps=6, checkpoint_every=1, output="back")) == ["step-1", "step-6"]


def test_a_run_that_is_stopped_in_a_spike_is_saved_beside_its_good_checkpoint(project):
    handler, settings = signal.getsignal(signal.SIGTERM), {"steps": 6, "checkpoint_every": 1, "keep_checkpoints": 1}
    stop = after_gradients(lambda step, _: step == 4 and os.kill(os.getpid(), signal.SIGTERM))
    with scripted([4.5, 4.4, 72, 16]), stop:
        assert saved(run(project, **settings)) == ["step-1", "step-4"]
    signal.signal(signal.SIGTERM, handler)
    with scripted([8, 7]):
        assert_nothing_saved(project, "diverged", **settings)


def test_blown_up_weights_are_never_saved_though_the_loss_looks_sane(project):
    settings = {"adapter": {"scheme": "ia3"}, "optimizer": {"lr": 1e7}, "checkpoint_every": 1}
    assert_nothing_saved(project, "a weight has grown past", **settings)
    assert not list(project.glob("out/checkpoints/*"))


def test_skipped_steps_cost_none_of_the_work_before_them(project):
    with poison({5, 6}):
        assert (run(project, steps=6) / "model").exists()
    with poison(range(4, 20)), pytest.raises(ShardplanError, match="checkpoint of step 13"):
        run(project, steps=20, output="stuck")
    with poison(range(3, 9)), pytest.raises(ShardplanError, match="not finite for 6 steps"):
        run(project, steps=8, output="mostly")


def test_a_warm_up_that_outlasts_the_epochs_is_reported(project, capsys):
    run(project, epochs=1, schedule={"warmup_steps": 500})
    assert "warm-up of 500 steps outlasts the run of 3" in capsys.readouterr().err


def test_a_save_that_is_due_on_a_skipped_step_is_made_after_the_next(project):
    with poison({2}):
        assert saved(run(project, steps=5, checkpoint_every=2, keep_checkpoints=9)) == ["step-3", "step-4", "step-5"]


def test_a_run_whose_gradients_are_all_zero_learnt_nothing_also_when_it_is_run_again(project):
    frozen = LORA | {"init_a": "zero"}
    for _ in range(2):
        assert_nothing_saved(project, "learnt nothing", adapter=frozen, checkpoint_every=1)


def test_a_run_with_no_rate_or_no_labels_learnt_nothing(project):
    assert_nothing_saved(project, "rate is 0 in every step", optimizer={"lr": 0})
    write_rows(project / "train.jsonl", [{"input_ids": [4, 5], "labels": [-100, -100]}])
    assert_nothing_saved(project, "label")


def test_the_starter_spec_learns_from_thirty_rows(tmp_path):
    save_model(write_project(tmp_path, rows=id_rows(30)) / "model", "llama")
    (tmp_path / "job.yaml").write_text(starting_spec("model", "a", "train.jsonl", Cluster(device="cpu")))
    code, said = command("run", tmp_path / "job.yaml")
    assert code == 0 and "without its warm-up" in said and column(tmp_path / "runs/a", "lr") == [1e-4]
    assert all(each.any() for each in exported(tmp_path / "runs/a").values())


def test_the_best_checkpoint_is_kept_across_a_resume_and_exported(project):
    write_rows(project / "valid.jsonl", id_rows(2))
    settings = {"data": {"eval": {"path": "valid.jsonl"}}, "eval_every": 1, "keep_best": True, "keep_checkpoints": 1}
    results = [{"eval_loss": each} for each in (3.0, 1.0, 2.0, float("nan"), 1.5, 4.0, 9.0)]
    with mock.patch.object(step_loop, "evaluate", side_effect=results):
        out = run(project, steps=3, **settings)
        assert saved(run(project, steps=6, **settings)) == ["step-2", "step-6"]
        assert export_checkpoint(run_plan(project, **settings), project, project / "best", "best") == 2
        write_rows(project / "valid.jsonl", id_rows(3))  # on which the earlier losses say nothing
        assert saved(run(project, steps=7, **settings)) == ["step-7"]
    expected = exported(run(project, steps=2, output="short"))
    torch.testing.assert_close(load_file(project / "best" / "model.safetensors"), expected, rtol=0, atol=0)
    assert column(out, "step") == list(range(1, 8))


def test_blown_up_weights_are_not_the_best_for_being_the_first_evaluated(project):
    settings = {"data": {"eval": {"fraction": 0.2}}, "eval_every": 3, "keep_best": True, "keep_checkpoints": 1}
    with blow_up(at=3):
        assert_nothing_saved(project, "checkpoint of step 2", checkpoint_every=2, **settings)


def test_training_goes_on_during_a_write_which_still_holds_its_own_step(project):
    write, trained_on = CheckpointWriter._write, threading.Event()

    def slow_write(*arguments):
        assert trained_on.wait(20)
        write(*arguments)

    release = after_gradients(lambda step, _: step == 5 and trained_on.set())
    with mock.patch.object(CheckpointWriter, "_write", slow_write), release:
        run(project, steps=5, checkpoint_every=3)
    export_checkpoint(run_plan(project), project, project / "third", 3)
    expected = exported(run(project, steps=3, output="short"))
    torch.testing.assert_close(load_file(project / "third" / "model.safetensors"), expected, rtol=0, atol=0)


def test_a_host_with_no_room_for_a_copy_saves_in_the_foreground_and_says_so(project, capsys):
    with mock.patch.object(checkpointing, "free_host_bytes", return_value=1000):
        assert saved(run(project, checkpoint_every=2)) == ["step-2", "step-4"]
    assert "training waits for each save" in capsys.readouterr().err


def test_an_old_checkpoint_goes_without_the_users_files_in_it(project):
    (run(project, steps=1) / "checkpoints" / "step-1" / "notes.txt").write_text("mine")
    out = run(project, keep_checkpoints=1)
    assert [each.name for each in out.glob("checkpoints/step-1*/*")] == ["notes.txt"]
