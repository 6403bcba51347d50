"""`--set` gives what editing the spec would."""

import json
import shlex

import pytest

from shardplan import ShardplanError, load_plan, read_spec
from tests.commands import command
from tests.runs import column, write_project
from tests.training.conftest import one_process  # noqa: F401

SPEC = """\
model: {source: model, init: random}
cluster: {device: cpu}
parallel: auto
adapter: [{scheme: lora, rank: 2}]
data: {path: train.jsonl}
train: {epochs: 1, batch_size: 4}
output: out
"""


@pytest.fixture
def spec(tmp_path):
    (write_project(tmp_path) / "job.yaml").write_text(SPEC)
    return tmp_path / "job.yaml"


def test_the_plan_is_that_of_the_edited_spec(spec):
    overrides = [
        "train.epochs=null", "train.steps=9", "train.steps=3", "train.optimizer.lr=1e-3", "parallel.shard=2",
        "cluster={device: cpu, devices_per_node: 2}", "adapter.0.targets=[q_proj]", "output=a=b",
        "tokenizer.source=null",
    ]  # fmt: skip
    edited = SPEC.replace("epochs: 1", "steps: 3, optimizer: {lr: 0.001}").replace("auto", "{shard: 2}")
    edited = edited.replace("cpu", "cpu, devices_per_node: 2").replace("rank: 2", "rank: 2, targets: [q_proj]")
    spec.with_name("edited.yaml").write_text(edited.replace(": out", ": a=b"))
    assert load_plan(spec, overrides) == load_plan(spec.with_name("edited.yaml"))


@pytest.mark.parametrize(
    ("override", "problem"),
    [
        ("train.steps", "is not KEY=VALUE"),
        ("train..steps=1", "is not KEY=VALUE"),
        ("output=", "is not KEY=VALUE"),
        ("output=#1", "as a comment"),
        ("output=[a", "is not YAML"),
        ("adaptor=null", "no such key to remove"),
        ("train.0=null", "no such key to remove"),
        ("adapter.rank=4", "no place in a list of 1"),
        ("train.stpes=4", r"unknown key train.stpes \(from --set train.stpes\)"),
        ("trian.steps=4", r"unknown key trian \(from --set trian.steps\)"),
        ("train.batch_size=0", r"\(from --set train.batch_size\)"),
    ],
)
def test_a_bad_override_is_named(spec, override, problem):
    with pytest.raises(ShardplanError, match=problem):
        read_spec(spec, [override])


@pytest.mark.usefixtures("one_process")
def test_every_command_that_reads_a_spec_takes_it(spec):
    folder, plan = spec.parent, spec.with_name("plan.json")
    for arguments in (
        ["check"], ["compile", "-o", plan], ["preview"], ["prepare"], ["run"], ["export", "-o", folder / "e"],
        ["launch"], ["verify"], ["search"], ["explain"], ["diff", spec],
    ):  # fmt: skip
        code, said = command(*arguments, spec, "--set", "train.seeed=1")
        assert code == 1 and "unknown key train.seeed" in said
    smaller = ["--set", "train.batch_size=6"]
    assert command("run", spec, *smaller)[0] == 0 and column(folder / "out", "step") == [1, 2]
    assert command("export", spec, *smaller, "-o", folder / "exported")[0] == 0
    assert command("compile", spec, *smaller, "-o", plan)[0] == 0
    assert json.loads(plan.read_text())["training"]["batch_size"] == 6
    assert command("diff", "--exit-code", spec, plan, *smaller)[0] == 0
    assert "is a plan" in command("run", plan, *smaller)[1]
    assert shlex.split(command("launch", spec, "--set", "output=$(a b)")[1])[-1] == "--set=output=$$(a b)"
