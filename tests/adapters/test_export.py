"""Each scheme's life on two ranks: it starts at the base model, learns, is exported, and can be started from."""

import json
import sys
from collections import OrderedDict

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn

from shardplan import apply_plan, compile_module, export_model, load_adapted
from shardplan.data.examples import Example, StepBatch
from shardplan.runtime.compat.torch import whole
from shardplan.training.objectives import objective_for
from shardplan.training.step import accumulate_gradients
from tests.adapters.models import HEAD, IA3, MODELS, NEMO, PTUNING, QLORA, SELECTIVE, bottleneck, label_of, lora, tied
from tests.jobs import id_rows, plan_for, share_model
from tests.ranks import run

IDS = torch.tensor([[5, 9, 200, 17, 33, 4, 81]])
SHARD, EXPERT = {"shard": 2}, {"shard": 2, "expert": 2}
MERGE = {"merge": True}
TRAIN = {"optimizer": {"lr": 0.01}}
# The model, the layout, the adapter, and the ways to load it besides ours.
QUICK = [
    ("llama", {"tensor": 2}, NEMO | MERGE, {"peft", "merged"}),
    ("gpt2", SHARD, lora(dora=True, rslora=True) | MERGE, {"peft", "merged"}),
    ("llama", SHARD, tied("mlpconcat"), {"peft"}),
    ("wide_llama", SHARD, QLORA | MERGE, {"peft", "merged"}),
    ("granitemoe", EXPERT, lora(rank=8) | MERGE, {"peft", "merged"}),
    ("gpt2", SHARD, IA3 | MERGE, {"peft", "merged"}),
    ("llama", {"replicate": 2}, PTUNING, {"peft"}),
    ("llama", SHARD, bottleneck(weight_tying=True, position_strategy="add"), set()),
    ("tied_llama", SHARD, SELECTIVE | MERGE, {"merged"}),
    ("llama", SHARD, [HEAD, lora()], {"peft"}),
]
MORE = [
    *(("llama", SHARD, tied(strategy, variant="nemo"), {"peft"}) for strategy in (None, "add", "biasadd", "concat")),
    ("phi3", SHARD, tied("add"), {"peft"}),
    ("neox", {"tensor": 2}, IA3 | MERGE, {"peft", "merged"}),
    ("wide_llama", SHARD, QLORA | {"dora": True} | MERGE, {"peft", "merged"}),
    *((model, EXPERT, lora() | MERGE, {"peft", "merged"}) for model in ("qwen3_moe", "gpt_oss", "deepseek")),
    ("qwen3_moe", EXPERT, lora(targets=["mlp_fc2"], layers=[1]), {"peft"}),
    ("qwen3_moe", EXPERT, IA3, {"peft"}),
    ("llama4", SHARD, lora() | MERGE, {"peft", "merged"}),
    ("llama", SHARD, [lora(targets=["attention"]) | MERGE, IA3, SELECTIVE], {"merged"}),
    ("gpt2", SHARD, [HEAD, IA3], {"peft"}),
    ("gemma2", SHARD, HEAD, set()),
    ("gpt2", SHARD, [PTUNING, lora()], set()),
]


@torch.no_grad()
def logits_of(sharded):
    logits = sharded.module.eval()(input_ids=IDS).logits
    sharded.module.train()
    return logits


def trained(sharded):
    return {name: whole(each, sharded.ranks.device) for name, each in sharded.trainable.items()}


def live(folder, model, parallel, adapter):
    label, entries = label_of(adapter), adapter if isinstance(adapter, list) else [adapter]
    stock = share_model(folder / "model", MODELS[model])
    sharded = apply_plan(plan_for(folder, parallel, adapter=adapter, train=TRAIN), folder)
    assert sum(each.numel() for each in sharded.trainable.values()) == sharded.plan.summary.trainable_parameters
    schemes = {entry["scheme"] for entry in entries}
    if not {"qlora", "ptuning", "mlp_head"} & schemes:
        torch.testing.assert_close(logits_of(sharded), stock(IDS).logits, rtol=1e-4, atol=1e-4, msg=label)

    score = 1.0 if "mlp_head" in schemes else None
    batch = StepBatch.of([Example(row["input_ids"], row["input_ids"], score) for row in id_rows(4)])
    forward, losses = objective_for(sharded), []
    for _ in range(4):
        torch.manual_seed(0)  # the same dropout, so that only learning moves the loss
        losses.append(accumulate_gradients(sharded, forward, batch).sum().item())
        sharded.step()
    assert losses[-1] < losses[0] - 0.01, (label, losses)

    export_model(sharded, folder / "out", folder)
    expected = logits_of(sharded)
    if dist.get_rank() == 0:
        save_file({"ids": IDS, "logits": expected.contiguous()}, folder / "expected.safetensors")
    start = {"init_from": "out/adapter" if entries[0].get("merge") else "out"}
    again = apply_plan(plan_for(folder, {"replicate": 2}, adapter=[entry | start for entry in entries]), folder)
    torch.testing.assert_close(trained(again), trained(sharded), rtol=0, atol=0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "cases", [pytest.param(QUICK, id="quick"), pytest.param(MORE, marks=pytest.mark.slow, id="more")]
)
def test_from_the_base_model_to_a_fresh_process(tmp_path, cases):
    jobs = {str(tmp_path / f"{index}-{case[0]}-{label_of(case[2])}"): case for index, case in enumerate(cases)}
    for job, (model, parallel, adapter, _) in jobs.items():
        live(tmp_path / job, model, parallel, adapter)
    if dist.get_rank() == 0:
        result = run([sys.executable, "-m", "tests.adapters.reload", *jobs], timeout=170, WORLD_SIZE="1")
        assert result.returncode == 0, result.stderr
        errors = json.loads(result.stdout)
        assert {job: set(found) for job, found in errors.items()} == {job: {"ours", *jobs[job][3]} for job in jobs}
        assert not {job: found for job, found in errors.items() if not max(found.values()) < 1e-4}


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("model", "parallel", "adapter"),
    [
        ("wide_llama", SHARD, [QLORA | {"dropout": 0.1, "variant": "nemo"}, IA3, PTUNING, bottleneck(dropout=0.1)]),
        ("granitemoe", EXPERT, lora(rank=3, dropout=0.1, dropout_position="post")),
        ("llama", {"tensor": 2}, [tied("mlpconcat", dropout=0.1), IA3, HEAD]),
        ("gpt2", {"replicate": 2}, [lora(dora=True, dropout=0.1), bottleneck(norm_position="post")]),
    ],
)
def test_bf16_with_dropout_gives_the_same_gradients_when_blocks_are_recomputed(tmp_path, model, parallel, adapter):
    share_model(tmp_path / "model", MODELS[model])
    score = 1.0 if HEAD in (adapter if isinstance(adapter, list) else ()) else None
    batch = StepBatch.of([Example(row["input_ids"], row["input_ids"], score) for row in id_rows(4)])

    def after_two_steps(recompute):
        train = TRAIN | {"activation_checkpointing": recompute}
        sharded = apply_plan(plan_for(tmp_path, parallel, adapter=adapter, precision="bf16", train=train), tmp_path)
        for step in (1, 2):
            sharded.begin_step(step)
            accumulate_gradients(sharded, objective_for(sharded), batch)
            assert 0 < sharded.step() < 1e3
        return trained(sharded)

    torch.testing.assert_close(after_two_steps(True), after_two_steps(False))


def own_module():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(OrderedDict(fc1=nn.Linear(8, 24), fc2=nn.Linear(24, 8))) for _ in range(2)))


@pytest.mark.ranks(2)
def test_qlora_on_a_module_of_the_caller(tmp_path):
    cluster, inputs = {"devices_per_node": 2, "device": "cpu"}, torch.ones(3, 8, dtype=torch.bfloat16)
    plan = compile_module(
        own_module, {"cluster": cluster, "parallel": SHARD, "adapter": QLORA, "train": TRAIN}
    ).unwrap()
    sharded = apply_plan(plan, module=own_module)
    with sharded.micro_batch():
        (before := sharded.module(inputs)).sum().backward()
    sharded.step()
    export_model(sharded, tmp_path / "out")
    with sharded.evaluating():
        after = sharded.module(inputs)
    assert after.sum() < before.sum()
    torch.testing.assert_close(load_adapted(tmp_path / "out", base=own_module().bfloat16())(inputs), after)
