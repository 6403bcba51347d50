"""Whole runs and `verify`, on the GPU."""

import json
import os
import sys

import pytest
import torch
import torch.distributed as dist

from shardplan.runtime.parallel.control import on_first_rank
from shardplan.training.loop import train
from tests.emulated.twins import (
    CONTEXT,
    EXPERT,
    PIPELINE,
    QLORA,
    RECOMPUTE,
    Job,
    as_installed,
    emulating,
    on_its_card,
    run_plan,
    tracing_all,
)
from tests.jobs import LORA, id_rows, save_model, spec_for, verified, write_rows
from tests.ranks import ROOT, run
from tests.runs import assert_same_run, column, exported, save_tokenizer

EVALUATED = {"eval": {"fraction": 0.25}}
PAIRS = [{"prompt": f"is {at} so? ", "chosen": "yes" * (1 + at % 3), "rejected": "no"} for at in range(12)]
H100 = {"device": "h100", "devices_per_node": 2}


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "job",
    [
        Job("llama"),
        pytest.param(Job("llama", adapter=QLORA), marks=pytest.mark.slow),
        pytest.param(Job("qwen3_moe", EXPERT), marks=pytest.mark.slow),
        pytest.param(Job("llama", sharding={"cpu_offload": True}), marks=pytest.mark.slow),
    ],
    ids=["full", "qlora", "expert", "offload"],
)
def test_a_run_evaluates_resumes_and_exports(job, tmp_path):
    def train_to(steps, output, device=None):
        settings = {"steps": steps, "eval_every": 2, "checkpoint_every": 1}
        assert train(run_plan(job.but(train=settings), tmp_path, output, device, **EVALUATED), tmp_path) == 0
        return tmp_path / output

    with on_its_card(job, tmp_path):
        train_to(2, "resumed")
        resumed, straight, twin = train_to(4, "resumed"), train_to(4, "straight"), train_to(4, "twin", "cpu")
    assert_same_run(resumed, straight)
    assert exported(straight).keys() == exported(twin).keys()
    torch.testing.assert_close(column(straight, "loss"), column(twin, "loss"), rtol=0.01, atol=0)
    assert column(straight, "eval_loss")[1::2] == pytest.approx(column(twin, "eval_loss")[1::2], rel=0.01)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("objective", "job"),
    [
        ("dpo", Job("mistral", adapter=LORA)),
        pytest.param("dpo", Job("llama", train={"compile": True, **RECOMPUTE}), marks=pytest.mark.slow),
        pytest.param("simpo", Job("gpt_oss", EXPERT), marks=pytest.mark.slow),
        pytest.param("kto", Job("tied_llama", PIPELINE), marks=pytest.mark.slow),
        pytest.param("reward", Job("llama", CONTEXT), marks=pytest.mark.slow),
    ],
)
def test_a_run_on_preferences_follows_its_twin(objective, job, tmp_path):
    def write_data():
        save_tokenizer(tmp_path / "model")
        write_rows(tmp_path / "pairs.jsonl", PAIRS)

    def losses_on(device, output):
        data = {"path": "pairs.jsonl", "max_length": 32, **EVALUATED}
        settings = job.train | {"steps": 3, "batch_size": 3, "optimizer": {"lr": 1e-3}}
        plan = as_installed(
            job.but(train=settings).plan(tmp_path, device, objective=objective, data=data, output=output)
        )
        with tracing_all(plan):
            assert train(plan, tmp_path) == 0
        dist.barrier()
        return [*column(tmp_path / output, "loss"), column(tmp_path / output, "eval_loss")[-1]]

    with on_its_card(job, tmp_path):
        on_first_rank(write_data)
        assert losses_on(None, "gpu") == pytest.approx(losses_on("cpu", "twin"), rel=0.05)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp32", marks=pytest.mark.slow)])
def test_verify_finds_no_difference(precision):
    with emulating("h100"):
        found = verified(
            "llama", {"shard": 2}, as_installed, cluster=H100, precision=precision, train={"compile": False}
        )
    assert found is None or (found and all(each.ok for each in found)), found


def emulated_shardplan(*arguments):
    path = os.pathsep.join(map(str, (ROOT / "tests/emulated/startup", ROOT)))
    result = run([sys.executable, "-m", "shardplan", *arguments], timeout=600, PYTHONPATH=path)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def write_spec(folder, steps):
    train = {"batch_size": 4, "steps": steps, "eval_every": 2}
    sections = {"data": {"path": "train.jsonl", "max_length": 32, **EVALUATED}, "train": train, "output": "out"}
    spec = spec_for({"shard": 2}, cluster=H100, precision="bf16", **sections)
    (folder / "spec.json").write_text(spec.model_dump_json(exclude_unset=True))
    return folder / "spec.json"


@pytest.fixture
def project(tmp_path):
    save_model(tmp_path / "model", "llama")
    write_rows(tmp_path / "train.jsonl", id_rows(24))
    return tmp_path


@pytest.mark.slow
def test_the_run_command(project):
    emulated_shardplan("run", write_spec(project, steps=2))
    result = emulated_shardplan("run", write_spec(project, steps=4))
    assert "resuming after step 2" in result.stderr
    assert "failed its test" not in result.stderr
    assert [loss is not None for loss in column(project / "out", "eval_loss")] == [False, True, False, True]
    assert exported(project / "out")


@pytest.mark.slow
def test_the_verify_command(project):
    result = emulated_shardplan("verify", write_spec(project, steps=2), "--device", "cuda", "--format", "json")
    report = json.loads(result.stdout)
    assert report["ok"]
    assert {each["precision"] for each in report["results"]} == {"fp32", "bf16"}
