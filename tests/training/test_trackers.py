"""Metrics and trackers. The libraries are the real ones, and write only to files."""

import json
import os
import threading
from contextlib import suppress
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM

from shardplan import ShardplanError, compile_plan
from shardplan.runtime.parallel.ranks import join_ranks
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.estimates import Speed
from shardplan.training.loop import train
from shardplan.training.output import Output
from shardplan.training.trackers import throughput, tracker
from shardplan.training.trackers.peak_rate import matmul_rate, peak_rate
from shardplan.training.trackers.reporting import reporting
from shardplan.training.trackers.throughput import step_flops
from tests.compiler import graphs
from tests.jobs import LORA, plan_for, write_config
from tests.runs import column, metrics_in, run_plan, write_project

pytestmark = pytest.mark.usefixtures("one_process")
CPU = torch.device("cpu")


@pytest.fixture(scope="module", autouse=True)
def offline(tmp_path_factory):
    home = tmp_path_factory.mktemp("wandb")
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB_", "MLFLOW_"))}
    variables |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    variables |= {f"WANDB_{kind}_DIR": str(home) for kind in ("CACHE", "CONFIG", "DATA")}
    with mock.patch.dict(os.environ, variables, clear=True):
        yield


@pytest.fixture(scope="module")
def wandb(offline):
    library = pytest.importorskip("wandb")
    yield library
    library.teardown()


@pytest.fixture
def mlflow(offline):
    return pytest.importorskip("mlflow")


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    return write_project(tmp_path)


def report_steps(plan, folder, steps, total=4, error=None):
    """Does the loop's part, with no model."""
    sharded = SimpleNamespace(plan=plan, ranks=join_ranks(plan))
    folder.mkdir(exist_ok=True)
    with reporting(sharded, Output(folder), steps[0] - 1, total) as report:
        for step in steps:
            report({"step": step, "loss": 1 / step, "grad_norm": 1.0, "tokens": 8, "seconds": 0.5}, [3, 5])
        if error:
            raise error


def wandb_records(file):
    """After its header, the file is a LevelDB log: blocks of 32 KiB, in which a record may have several pieces."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pieces, records = file.read_bytes(), 7, b"", []
    while at < len(content):
        if (left := -at % 2**15) < 7:
            at += left
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        pieces += content[at + 7 : at + 7 + size]
        at += 7 + size
        if kind in (1, 4):  # whole, or the last piece
            records.append(Record.FromString(pieces))
            pieces = b""
    return records


def wandb_starts(folder):
    def values(items):
        return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}

    starts = []
    for file in sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=lambda file: file.stat().st_mtime_ns):
        records = wandb_records(file)
        start = SimpleNamespace(
            run=next(each.run for each in records if each.HasField("run")),
            config=values(item for each in records for item in each.config.update),
            history=[values(each.history.item) for each in records if each.HasField("history")],
            exit_code=next(each.exit.exit_code for each in records if each.HasField("exit")),
            kinds={each.WhichOneof("record_type") for each in records},
            files=[each.name for each in file.parent.glob("files/*")],
        )
        starts.append(start)
    return starts


def mlflow_runs(mlflow, store, experiment="shardplan"):
    """Oldest first, each with a function that gives a metric's values by step."""
    with mock.patch.dict(os.environ, MLFLOW_ALLOW_FILE_STORE="true"):
        client = mlflow.MlflowClient(store.as_uri())
        runs = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])[::-1]
        return [
            SimpleNamespace(
                status=run.info.status,
                params=run.data.params,
                tags=run.data.tags,
                history={
                    name: [(each.step, each.value) for each in client.get_metric_history(run.info.run_id, name)]
                    for name in run.data.metrics
                },
            )
            for run in runs
        ]


def test_a_run_gives_both_trackers_its_metrics_and_settings_and_nothing_else(project, wandb, mlflow):
    variables = set(os.environ)
    train(run_plan(project, adapter=LORA, wandb=True, mlflow=True), project)
    out, lines = project / "out", metrics_in(project / "out")
    assert not list((project / "elsewhere").iterdir())
    assert not {name for name in set(os.environ) - variables if name.startswith("MLFLOW_")}
    settings = {"train.optimizer.lr": 0.01, "train.steps": 4, "adapter.rank": 4, "data.path": "train.jsonl"}

    (start,) = wandb_starts(out)
    assert [{name: row[name] for name in lines[0]} for row in start.history] == lines
    assert settings.items() <= start.config.items()
    assert (start.exit_code, start.run.project, start.run.display_name) == (0, "shardplan", "out")
    assert not start.files and not start.run.host and not start.run.git.commit
    assert not start.kinds & {"environment", "stats", "output", "output_raw", "files", "artifact"}

    (run,) = mlflow_runs(mlflow, out / "mlruns")
    assert run.history == {name: list(enumerate(column(out, name), 1)) for name in lines[0].keys() - {"step"}}
    assert {key: str(value) for key, value in settings.items()}.items() <= run.params.items()
    assert (run.status, run.tags) == ("FINISHED", {"mlflow.runName": "out"})


def test_a_resumed_run_goes_on_in_the_same_runs_and_each_ending_has_its_status(project, wandb, mlflow):
    out, statuses = project / "out", []
    for steps, total, error in (([1, 2], 4, None), ([3], 4, ZeroDivisionError()), ([3, 4, 5], 5, None)):
        with suppress(ZeroDivisionError):
            report_steps(run_plan(project, steps=total, wandb=True, mlflow=True), out, steps, total, error)
        (run,) = mlflow_runs(mlflow, out / "mlruns")
        statuses.append(run.status)
    assert statuses == ["KILLED", "FAILED", "FINISHED"]
    assert [step for step, _ in run.history["loss"]] == [1, 2, 3, 3, 4, 5]
    assert (run.params["train.steps"], run.params["train.steps.from_step_3"]) == ("4", "5")
    starts = wandb_starts(out)
    assert [each.exit_code for each in starts] == [255, 1, 0]
    assert [row["step"] for each in starts for row in each.history] == [1, 2, 3, 3, 4, 5]
    assert len({each.run.run_id for each in starts}) == 1


def test_another_job_in_the_folder_gets_new_runs_even_if_it_turns_them_on_later(project, wandb, mlflow):
    out = project / "out"
    report_steps(run_plan(project, wandb=True, mlflow=True), out, [1])
    report_steps(run_plan(project, seed=1), out, [1, 2])
    report_steps(run_plan(project, seed=1, wandb=True, mlflow=True), out, [3])
    assert [run.params["train.seed"] for run in mlflow_runs(mlflow, out / "mlruns")] == ["0", "1"]
    assert len({each.run.run_id for each in wandb_starts(out)}) == 2


def test_the_variables_of_mlflow_say_where_and_a_store_without_the_run_gets_a_new_one(project, mlflow, monkeypatch):
    plan = run_plan(project, mlflow=True)
    report_steps(plan, project / "out", [1, 2])
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (project / "store").as_uri())
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "mine")
    report_steps(plan, project / "out", [3, 4])
    (run,) = mlflow_runs(mlflow, project / "store", "mine")
    assert run.history["loss"] == [(3, 1 / 3), (4, 1 / 4)]


def test_a_bad_uri_is_an_error_that_also_fails_the_tracker_before_it(project, wandb, mlflow, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense://store")
    with pytest.raises(ShardplanError, match=r"MLflow cannot start: .*nonsense://store"):
        report_steps(run_plan(project, wandb=True, mlflow=True), project / "out", [1])
    assert [each.exit_code for each in wandb_starts(project / "out")] == [1]


def test_wandb_without_a_login_is_an_error_and_no_prompt(project, wandb):
    """The library stays offline, in which it has no login. Only shardplan is told that it is online."""
    online = SimpleNamespace(settings=SimpleNamespace(mode="online"))
    with (
        mock.patch.object(wandb, "setup", return_value=online),
        mock.patch.object(wandb, "login", wraps=wandb.login) as login,
        pytest.raises(ShardplanError, match=r"not logged in .*wandb login"),
    ):
        report_steps(run_plan(project, wandb=True), project / "out", [1])
    login.assert_called_once_with(prompt=False)


@pytest.mark.parametrize(("library", "folder"), [("mlflow", "mlruns"), ("tensorboard", "tensorboard")])
def test_a_tracker_that_breaks_is_reported_once_and_the_run_goes_on(project, capsys, library, folder):
    pytest.importorskip(library)

    def steps_that_break_it():
        yield from (1, 2)
        (project / "out" / folder).rename(project / "gone")
        yield from (3, 4)

    plan = run_plan(project, **{library: True})
    (project / "out").mkdir()
    with reporting(SimpleNamespace(plan=plan, ranks=join_ranks(plan)), Output(project / "out"), 0, 4) as report:
        for step in steps_that_break_it():
            report({"step": step, "loss": 1.0, "grad_norm": 1.0, "tokens": 8, "seconds": 0.5}, [8])
    errors = capsys.readouterr().err
    assert errors.count("may lack some steps") == 1 and "Traceback" not in errors
    assert column(project / "out", "step") == [1, 2, 3, 4]


def test_a_tracker_that_hangs_holds_up_no_step_and_not_the_end(capsys, monkeypatch):
    monkeypatch.setattr(tracker, "SECONDS_TO_FINISH", 0.05)
    answer = threading.Event()
    feed = tracker.Feed(mock.Mock(log=lambda steps: answer.wait()))
    feed.log({"step": 1}), feed.log({"step": 2}), feed.finish("finished")
    answer.set()
    assert capsys.readouterr().err.count("did not answer") == 1


def test_a_tensorboard_folder_that_cannot_be_made_is_named(project):
    pytest.importorskip("tensorboard")
    (project / "out").mkdir()
    (project / "out" / "tensorboard").touch()
    with pytest.raises(ShardplanError, match=r"cannot write .*tensorboard: File exists"):
        report_steps(run_plan(project, tensorboard=True), project / "out", [1])


def with_speed(plan, **fields):
    return Plan(**plan.fields_except("speed"), speed=Speed(**plan.speed.fields_except(*fields), **fields))


def test_the_metrics_that_follow_from_a_step(project, capsys):
    plan = with_speed(run_plan(project), token_flops=100, attention_flops=10, peak_flops=22_800)
    clock = SimpleNamespace(perf_counter=iter([100, 102, 110, 111]).__next__)
    with mock.patch.object(throughput, "time", clock):
        report_steps(plan, project / "out", [1, 2, 3, 4])
    out = project / "out"
    assert column(out, "tokens_per_second") == [16] * 4
    assert column(out, "mfu") == pytest.approx([(100 * 8 + 10 * (9 + 25)) / 0.5 / 22_800] * 4)
    assert column(out, "seconds_left") == [3 * 0.5, 2 * 2, 1 * 5, 0]
    assert all(2**26 < before <= after for before, after in pairwise(column(out, "peak_memory_bytes")))
    line = capsys.readouterr().err.splitlines()[1]
    assert "16 tokens/s  MFU 10.0%" in line and line.endswith("GiB  0:00:04 left")


def test_a_plan_without_a_count_of_flops_has_no_mfu(project):
    report_steps(with_speed(run_plan(project), token_flops=None), project / "out", [1])
    assert "mfu" not in metrics_in(project / "out")[0]


def test_only_a_listed_gpu_has_a_peak_rate_in_its_plan():
    def planned(**cluster):
        return compile_plan(graphs.job({"shard": 2}, cluster={"devices_per_node": 2, **cluster}), graphs.decoder())

    assert peak_rate(planned(device="h100").unwrap(), CPU) == 2 * 989e12
    assert planned(device="cpu").unwrap().speed.peak_flops is None
    assert planned(device="another", memory_gib=48).unwrap().speed.peak_flops is None


def test_timing_a_matmul_leaves_the_global_generator_alone():
    state = torch.get_rng_state()
    assert 1e8 < matmul_rate.__wrapped__(CPU, torch.float32) < 1e14
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.ranks(2)
def test_the_ranks_report_together(tmp_path):
    project = write_project(tmp_path / str(dist.get_rank()))
    with (
        mock.patch.object(throughput, "peak_so_far", return_value=2**33 + dist.get_rank()),
        mock.patch("shardplan.training.trackers.peak_rate.matmul_rate", return_value=1e9 * (1 + dist.get_rank())),
        mock.patch("shardplan.runtime.parallel.ranks.require_one_plan"),
    ):
        plan = run_plan(project, {"shard": 2})
        report_steps(plan, project / "out", [1])
    if dist.get_rank() == 0:
        (line,) = metrics_in(project / "out")
        assert line["peak_memory_bytes"] == 2**33 + 1
        assert line["mfu"] == pytest.approx(step_flops(plan, [3, 5]) / 0.5 / 3e9)


def counted_by_torch(model, lengths):
    with FlopCounterMode(display=False) as counter:
        for length in lengths:
            model(torch.arange(length)[None], use_cache=False).logits.sum().backward()
    rotary = (counts for name, counts in counter.get_flop_counts().items() if name.endswith("rotary_emb"))
    return counter.get_total_flops() - sum(sum(counts.values()) for counts in rotary)


def stock_model(folder):
    config = AutoConfig.from_pretrained(folder / "model")
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager", experts_implementation="eager")


@pytest.mark.parametrize(
    ("model", "parallel"),
    [("llama", {}), ("tied_llama", {"tensor": 2}), ("gpt2", {"shard": 2}), ("qwen3_moe", {"shard": 2, "expert": 2})],
)
def test_the_flops_are_those_that_torch_counts_on_any_layout(tmp_path, model, parallel):
    write_config(tmp_path / "model", model)
    plan = plan_for(tmp_path, parallel, init="random", train={"activation_checkpointing": True})
    assert step_flops(plan, [5, 23]) == counted_by_torch(stock_model(tmp_path), [5, 23])


@pytest.mark.parametrize("first", [0, 2])
def test_frozen_weights_have_no_gradient_and_frozen_first_blocks_no_backward_pass(tmp_path, first):
    import peft

    write_config(tmp_path / "model", "llama", num_hidden_layers=4)
    targets = [f"model.layers.{layer}.self_attn.q_proj" for layer in range(first, 4)]
    plan = plan_for(tmp_path, init="random", adapter={**LORA, "targets": targets})
    model = stock_model(tmp_path)
    # The count gives the first trained block a whole backward pass, as if its input needed a gradient.
    model.model.layers[first].register_forward_pre_hook(lambda _, inputs: (inputs[0].requires_grad_(), *inputs[1:]))
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=LORA["rank"], target_modules=targets))
    assert step_flops(plan, [5, 23]) == counted_by_torch(adapted, [5, 23])
