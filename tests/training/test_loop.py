"""Whole runs in one process: metrics, schedules, evaluation, and the output folder."""

import json
import math
import os
import shutil
import signal
from unittest import mock

import pytest
import torch
from filelock import FileLock
from transformers import AutoModelForCausalLM, AutoTokenizer, get_scheduler

from shardplan import ShardplanError
from shardplan.runtime.compat.torch import local
from shardplan.schemas.base import FORMAT_VERSION
from shardplan.training import output, step_loop
from shardplan.training.loop import train
from tests.jobs import LORA, id_rows, save_model, write_rows
from tests.runs import assert_same_run, column, exported, metrics_in, run_plan, save_tokenizer, write_project

pytestmark = pytest.mark.usefixtures("one_process")


@pytest.fixture
def project(tmp_path):
    return write_project(tmp_path)


def run(folder, **settings):
    plan = run_plan(folder, **settings)
    train(plan, folder)
    return folder / plan.output


def saved(out):
    return sorted(each.name for each in (out / "checkpoints").iterdir())


def mean_loss(model, rows):
    ids = [torch.tensor([row["input_ids"]]) for row in rows]
    return sum(model(each, labels=each).loss * (each.numel() - 1) for each in ids) / sum(
        each.numel() - 1 for each in ids
    )


def after_gradients(action):
    """Calls `action(step, sharded)` once each step's gradients are there."""
    accumulate, steps = step_loop.accumulate_gradients, iter(range(1, 1000))

    def patched(sharded, *arguments):
        losses = accumulate(sharded, *arguments)
        action(next(steps), sharded)
        return losses

    return mock.patch.object(step_loop, "accumulate_gradients", patched)


def test_a_run_equals_a_plain_loop_with_adamw_a_schedule_and_decay_that_spares_norms_and_biases(project):
    plain, rows = save_model(project / "model", "llama").train(), id_rows()
    optimizer = {"lr": 0.01, "weight_decay": 0.5, "eps": 1e-4}
    schedule = {"name": "cosine", "warmup_steps": 2}
    out = run(project, init="pretrained", data={"shuffle": False}, steps=5, optimizer=optimizer, schedule=schedule)

    spared = [each for name, each in plain.named_parameters() if "norm" in name or name.endswith("bias")]
    decayed = [each for each in plain.parameters() if all(each is not other for other in spared)]
    adamw = torch.optim.AdamW([{"params": decayed}, {"params": spared, "weight_decay": 0}], **optimizer)
    scheduler = get_scheduler("cosine", adamw, 2, 5)
    assert column(out, "step") == [1, 2, 3, 4, 5]
    for step, line in enumerate(metrics_in(out)):
        batch = [rows[index % len(rows)] for index in range(5 * step, 5 * step + 5)]
        loss = mean_loss(plain, batch)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        expected = {"loss": loss.item(), "grad_norm": norm.item(), "lr": scheduler.get_last_lr()[0]}
        assert {name: line[name] for name in expected} == pytest.approx(expected, rel=1e-4)
        assert line["tokens"] == sum(len(row["input_ids"]) for row in batch) and line["seconds"] > 0
        adamw.step(), scheduler.step(), adamw.zero_grad()
    torch.testing.assert_close(exported(out), dict(plain.state_dict()), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ({}, [1, 1, 1, 1]),
        ({"warmup_steps": 2}, [0, 0.5, 1, 1]),
        ({"name": "linear"}, [1, 0.75, 0.5, 0.25]),
        ({"name": "linear", "warmup_ratio": 0.5}, [0, 0.5, 1, 0.5]),
        ({"name": "linear", "warmup_ratio": 0.9, "max_warmup_steps": 2}, [0, 0.5, 1, 0.5]),
    ],
)
def test_schedules(project, schedule, factors):
    assert column(run(project, schedule=schedule), "lr") == pytest.approx([0.01 * each for each in factors])


def test_epochs_see_every_example_once_each_even_when_the_run_is_extended_after_a_short_step(project):
    tokens = sum(len(row["input_ids"]) for row in id_rows())
    out = run(project, epochs=1)
    assert (column(out, "step"), sum(column(out, "tokens"))) == ([1, 2, 3], tokens)
    run(project, epochs=2)
    assert (column(out, "step"), sum(column(out, "tokens"))) == ([1, 2, 3, 4, 5, 6], 2 * tokens)
    assert column(out, "epoch")[2::3] == [1, 2]
    assert column(out, "tokens")[:3] != column(out, "tokens")[3:]


def test_evaluation_reports_the_loss_of_that_step_and_leaves_training_as_it_was(tmp_path):
    project, rows = write_project(tmp_path, "gpt2"), id_rows(20)[12:]
    write_rows(project / "valid.jsonl", rows)
    out = run(project, data={"eval": {"path": "valid.jsonl"}}, eval_every=3)
    assert [loss is not None for loss in column(out, "eval_loss")] == [False, False, True, True]
    expected = mean_loss(AutoModelForCausalLM.from_pretrained(out / "model"), rows).item()
    assert column(out, "eval_loss")[-1] == pytest.approx(expected, rel=1e-5)
    assert_same_run(out, run(project, output="plain"))


@pytest.mark.parametrize(("interval", "steps"), [("epoch", [3, 5, 7]), ({"per_epoch": 2}, [2, 3, 4, 5, 6, 7])])
def test_saving_and_evaluating_follow_the_step_that_completes_each_epoch_or_part(project, interval, steps):
    write_rows(project / "valid.jsonl", id_rows(2))
    every = {"eval_every": interval, "checkpoint_every": interval, "keep_checkpoints": 9}
    out = run(project, data={"eval": {"path": "valid.jsonl"}}, epochs=2.75, **every)  # 12 rows, 5 a step
    assert [line["step"] for line in metrics_in(out) if "eval_loss" in line] == steps
    assert saved(out) == [f"step-{step}" for step in steps]


def test_another_weight_is_another_job(project):
    def mixed(weight):
        return {"path": None, "sources": [{"path": "train.jsonl", "weight": weight}, {"path": "train.jsonl"}]}

    run(project, data=mixed(2), steps=1)
    with pytest.raises(ShardplanError, match=r"data\.sources\.0\.weight was 2\.0 and is 3\.0"):
        run(project, data=mixed(3), steps=2)


def test_another_number_of_held_out_rows_is_another_job(project):
    run(project, data={"eval": {"rows": 2}}, steps=1)
    with pytest.raises(ShardplanError, match=r"data\.eval\.rows was 2 and is 3"):
        run(project, data={"eval": {"rows": 3}})


def test_a_held_out_fraction_is_never_trained_on(tmp_path):
    rows = [{"input_ids": [5] * (1 + 2**row)} for row in range(6)]  # the token count shows which rows were taken
    out = run(write_project(tmp_path, rows=rows), data={"eval": {"fraction": 0.34}}, epochs=1)
    taken = sum(column(out, "tokens")) - 4
    assert taken.bit_count() == 4
    others = [row for index, row in enumerate(rows) if not taken >> index & 1]
    expected = mean_loss(AutoModelForCausalLM.from_pretrained(out / "model"), others).item()
    assert column(out, "eval_loss") == [pytest.approx(expected, rel=1e-5)]


def test_tensorboard_has_each_step_once_after_a_resume(project):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    out = run(project, tensorboard=True, checkpoint_every=2)
    shutil.rmtree(out / "model"), shutil.rmtree(out / "checkpoints" / "step-4")
    run(project, tensorboard=True)
    scalars = events.EventAccumulator(str(out / "tensorboard")).Reload().Scalars("loss")
    assert [each.step for each in scalars] == [1, 2, 3, 4]
    assert [each.value for each in scalars] == pytest.approx(column(out, "loss"))


def test_the_export_has_the_tokenizer(tmp_path):
    project = write_project(tmp_path, rows=[{"text": "one"}, {"text": "two"}])
    tokenizer = save_tokenizer(project / "model")
    loaded = AutoTokenizer.from_pretrained(run(project, steps=1) / "model")
    assert (loaded.encode("two"), loaded.chat_template) == (tokenizer.encode("two"), tokenizer.chat_template)


def poison(steps):
    def action(step, sharded):
        if step in steps:
            local(next(iter(sharded.trainable.values())).grad).fill_(math.nan)

    return after_gradients(action)


def test_a_non_finite_step_is_skipped_and_reported(project, capsys):
    with poison({4}):
        out = run(project)
    assert [norm is None for norm in column(out, "grad_norm")] == [False, False, False, True]
    assert "step 4 was skipped" in capsys.readouterr().err
    torch.testing.assert_close(exported(out), exported(run(project, output="short", steps=3)), rtol=0, atol=0)


def test_a_run_that_stays_non_finite_stops(project):
    with poison(range(2, 20)), pytest.raises(ShardplanError, match="not finite for 10 steps in a row"):
        run(project, steps=20)
    assert len(metrics_in(project / "out")) == 11 and not (project / "out" / "model").exists()


def test_sigterm_saves_and_the_resumed_run_repeats_its_dropout(tmp_path):
    project, handler = write_project(tmp_path, "gpt2"), signal.getsignal(signal.SIGTERM)
    plan = run_plan(project, schedule={"name": "linear"})
    with after_gradients(lambda step, _: step == 2 and os.kill(os.getpid(), signal.SIGTERM)):
        stopped_by = train(plan, project)
    signal.signal(signal.SIGTERM, handler)
    assert stopped_by == signal.SIGTERM and saved(project / "out") == ["step-2"]
    assert not (project / "out" / "model").exists()
    assert train(plan, project) == 0
    assert_same_run(project / "out", run(project, output="whole", schedule={"name": "linear"}))


def test_the_last_few_checkpoints_are_kept(project):
    assert saved(run(project, steps=6, checkpoint_every=1, keep_checkpoints=3)) == ["step-4", "step-5", "step-6"]


@pytest.mark.parametrize("damage", ["no record", "half a record", "short file", "missing file", "never renamed"])
def test_a_half_written_checkpoint_is_passed_over(project, damage):
    whole = run(project, output="whole", checkpoint_every=2)
    out = shutil.copytree(whole, project / "out")
    shutil.rmtree(out / "model")
    last = out / "checkpoints" / "step-4"
    {
        "no record": lambda: (last / "checkpoint.json").unlink(),
        "half a record": lambda: os.truncate(last / "checkpoint.json", 30),
        "short file": lambda: os.truncate(next(last.glob("*.distcp")), 100),
        "missing file": lambda: (last / ".metadata").unlink(),
        "never renamed": lambda: last.rename(last.with_name(".step-4.partial")),
    }[damage]()
    os.truncate(out / "metrics.jsonl", (out / "metrics.jsonl").stat().st_size - 20)
    assert_same_run(run(project, checkpoint_every=2), whole)
    assert column(out, "seconds")[:2] == column(whole, "seconds")[:2]
    assert saved(out) == ["step-2", "step-4"] + ([] if damage == "never renamed" else ["step-4.damaged"])


def test_a_checkpoint_from_a_newer_format_is_refused(project):
    record = run(project) / "checkpoints" / "step-4" / "checkpoint.json"
    record.write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(ShardplanError, match=f"format version {FORMAT_VERSION + 1}"):
        run(project, steps=6)


def test_a_finished_run_is_left_alone_and_can_be_extended(project, capsys):
    def files():
        return {file: file.read_bytes() for file in (out / "metrics.jsonl", *out.glob("model/*"))}

    out = run(project, adapter=LORA)
    before = files()
    for steps in (4, 2):
        run(project, adapter=LORA, steps=steps)
        assert files() == before and "already finished" in capsys.readouterr().err
    assert_same_run(run(project, adapter=LORA, steps=6), run(project, adapter=LORA, steps=6, output="whole"))
    shutil.rmtree(out / "checkpoints")
    before = files()
    with pytest.raises(ShardplanError, match="no longer its checkpoint"):
        run(project, adapter=LORA, steps=8)
    assert files() == before


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ({"optimizer": {"lr": 0.02}}, "train.optimizer.lr was 0.01 and is 0.02"),
        ({"adapter": LORA | {"rank": 8}}, "adapter.rank was 4 and is 8"),
        ({"data": {"max_length": 9}, "seed": 3}, "data.max_length was 64 and is 9; train.seed was 0 and is 3"),
    ],
)
def test_another_job_is_refused_with_the_difference(project, change, difference):
    before = metrics_in(run(project, adapter=LORA, steps=1))
    with pytest.raises(ShardplanError, match=difference):
        run(project, **{"adapter": LORA} | change)
    assert metrics_in(project / "out") == before


def test_changed_rows_are_another_job_and_the_same_rows_saved_again_are_not(project):
    run(project, steps=1)
    data = project / "train.jsonl"
    data.write_bytes(b"\xef\xbb\xbf" + data.read_bytes().replace(b"\n", b"\r\n"))
    assert column(run(project, steps=2), "step") == [1, 2]
    write_rows(data, id_rows()[::-1])
    with pytest.raises(ShardplanError, match="rows or the tokenizer have changed"):
        run(project, steps=3)


@pytest.mark.parametrize("name", ["model/weights.bin", "metrics.jsonl", "job.json"])
def test_files_of_something_else_are_never_overwritten(project, name):
    file = project / "out" / name
    file.parent.mkdir(parents=True)
    file.write_text("mine")
    with pytest.raises(ShardplanError, match="holds results"):
        run(project)
    assert file.read_text() == "mine"


def test_a_folder_whose_job_never_saved_can_be_taken_over(project):
    with poison(range(9)), pytest.raises(ShardplanError):
        run(project)
    assert column(run(project, optimizer={"lr": 0.001}, steps=2), "lr") == [0.001, 0.001]


def test_two_runs_cannot_write_to_one_folder(project, monkeypatch):
    monkeypatch.setattr(output, "SECONDS_TO_SETTLE", 0.1)
    (project / "out").mkdir()
    with FileLock(project / "out" / ".lock"), pytest.raises(ShardplanError, match="another run is writing"):
        run(project)
