"""Quantised experts, 8 bits and tensor parallelism: on any layout, QLoRA is LoRA on the same dequantised weights."""

import math
from unittest import mock

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, int8_vectorwise_dequant, int8_vectorwise_quant, quantize_4bit
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM

from shardplan import apply_plan, export_model, load_adapted
from shardplan.data.examples import Example, StepBatch
from shardplan.runtime.adapters import attach_trained, quantized_experts
from shardplan.runtime.compat.torch import whole
from shardplan.runtime.saving.checkpoints import load_checkpoint, save_checkpoint
from shardplan.runtime.saving.load_example import load_example
from shardplan.schemas.plan.adapters import ResolvedLora
from shardplan.training.objectives import objective_for
from shardplan.training.step import accumulate_gradients
from tests.adapters.models import IA3, MODELS, QLORA, label_of
from tests.jobs import assert_matches_one_process, id_rows, plan_for, share_model

CPU = torch.device("cpu")
TENSOR, EXPERT = {"tensor": 2}, {"shard": 2, "expert": 2}
MOVED = QLORA | {"init_b": "normal"}
INT8, ATTENTION = {"bits": 8}, {"targets": ["attention"]}
RECOMPUTE = {"train": {"activation_checkpointing": True}}
ROWS = [row["input_ids"] for row in id_rows(6)]
BATCH = StepBatch.of([Example(row, row) for row in ROWS])


def case(model, parallel, adapter, slow=True, **sections):
    ranks = pytest.mark.ranks(math.prod(degree for axis, degree in parallel.items() if axis != "expert"))
    options = [label_of(adapter), *(word for word in ("bits", "targets") if word in str(adapter)), *sections]
    name = "-".join([model, *(f"{axis}{degree}" for axis, degree in parallel.items()), *options])
    marks = [ranks, pytest.mark.slow] if slow else [ranks]
    return pytest.param(model, parallel, {"adapter": adapter, **sections}, marks=marks, id=name)


def rounded_by_bitsandbytes(matrix, bits):
    if bits == 8:
        values, scales, _ = int8_vectorwise_quant(matrix.half())
        return int8_vectorwise_dequant(values, scales)
    return dequantize_4bit(*quantize_4bit(matrix, compress_statistics=True, quant_type="nf4"))


@torch.no_grad()
def round_in_place(model, bits):
    for name, weight in model.named_parameters():
        if name.endswith(("_proj.weight", "_proj")):
            for matrix in weight.view(-1, *weight.shape[-2:]):
                matrix.copy_(rounded_by_bitsandbytes(matrix, bits))


def gathered(tensors):
    return {name: whole(each, CPU).detach().clone() for name, each in tensors.items()}


@pytest.mark.parametrize(
    ("model", "parallel", "sections"),
    [
        case("qwen3_moe", {"tensor": 2, "expert": 2}, MOVED, slow=False),
        case("llama4", {"shard": 2}, MOVED | INT8, slow=False),
        case("llama", TENSOR, MOVED, sharding={"sequence_parallel": True}),
        case("qwen3_moe", {"shard": 3}, MOVED),
        case("qwen3_moe", TENSOR, MOVED | INT8),
        case("qwen3_moe", EXPERT, MOVED | ATTENTION, **RECOMPUTE),
        case("gpt_oss", {"shard": 4, "expert": 2}, MOVED),
        case("wide_llama", {"shard": 2, "tensor": 2}, MOVED, **RECOMPUTE),
        case("llama4", TENSOR, MOVED | ATTENTION, **RECOMPUTE),
    ],
)
def test_gradients_are_those_of_lora_on_what_bitsandbytes_gives(tmp_path, model, parallel, sections):
    plain = share_model(tmp_path / "model", MODELS[model])
    sharded = apply_plan(plan_for(tmp_path, parallel, **sections), tmp_path)
    start = gathered(sharded.trainable)
    accumulate_gradients(sharded, objective_for(sharded), BATCH)
    found = gathered({name: each.grad for name, each in sharded.trainable.items()})

    round_in_place(plain, sections["adapter"].get("bits", 4))
    (qlora,) = sharded.plan.adapters
    lora = ResolvedLora(**qlora.fields_except("scheme", "quantized", "quantized_experts"), scheme="lora")
    attach_trained(plain, [lora], start)
    for row in map(torch.tensor, ROWS):
        (cross_entropy(plain(row[None]).logits[0, :-1], row[1:], reduction="sum") / BATCH.label_count).backward()
    for name, gradient in found.items():
        expected = plain.get_parameter(name).grad
        assert (gradient - expected).norm() <= 1e-4 * expected.norm(), name


@pytest.mark.parametrize(
    ("model", "parallel", "sections"),
    [
        case("llama", TENSOR, [QLORA, IA3]),
        case("phi3", TENSOR, QLORA | INT8),
        case("deepseek", {"tensor": 2, "expert": 2}, QLORA | ATTENTION),
        case("llama4", {"shard": 2}, QLORA),
        case("granitemoe", EXPERT, QLORA | INT8, precision="fp32", sharding={"cpu_offload": True}),
    ],
)
def test_verify_agrees(model, parallel, sections):
    assert_matches_one_process(MODELS[model], parallel, **sections)


@pytest.mark.ranks(2)
def test_a_run_moves_to_another_layout_and_exports_what_it_trained(tmp_path):
    share_model(tmp_path / "model", "granitemoe")
    sections = {"adapter": MOVED | {"merge": True}, "train": {"optimizer": {"lr": 0.01}}}
    with mock.patch.object(quantized_experts, "pack", wraps=quantized_experts.pack) as pack:
        first = apply_plan(plan_for(tmp_path, EXPERT, **sections), tmp_path)
    assert pack.call_count == 2 * 2 * 4  # blocks, matrices and this rank's experts

    def step(sharded):
        accumulate_gradients(sharded, objective_for(sharded), BATCH)
        return sharded.step()

    step(first)
    save_checkpoint(first, tmp_path / "checkpoints", 1)
    second = apply_plan(plan_for(tmp_path, TENSOR, **sections), tmp_path)
    assert load_checkpoint(second, tmp_path / "checkpoints").step == 1
    for name, sharded in (("first", first), ("second", second)):
        export_model(sharded, tmp_path / name, tmp_path)
    files = [(tmp_path / name / "model.safetensors").read_bytes() for name in ("first", "second")]
    assert files[0] == files[1]
    assert "load_adapted" in load_example(second.plan, tmp_path / "second/adapter").code

    ids = torch.tensor(ROWS[1:2])
    with first.evaluating():
        expected = first.module(input_ids=ids).logits
        for loaded in (
            AutoModelForCausalLM.from_pretrained(tmp_path / "second"),
            load_adapted(tmp_path / "second/adapter"),
        ):
            torch.testing.assert_close(loaded(ids).logits, expected, rtol=1e-4, atol=1e-4)
    assert step(second) == pytest.approx(step(first), rel=1e-4)


@pytest.mark.ranks(2)
@pytest.mark.slow
@pytest.mark.parametrize("model", ["qwen3_moe", "llama4"])
def test_no_dequantised_weight_waits_for_the_backward_pass(tmp_path, model):
    share_model(tmp_path / "model", MODELS[model])
    sharded = apply_plan(plan_for(tmp_path, {"replicate": 2}, adapter=QLORA), tmp_path)
    shapes = {tuple(sorted(each.unpacked)) for each in sharded.plan.layout.parameters if each.unpacked}
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        sharded.module(input_ids=torch.arange(7)[None])
    assert saved and not shapes & {tuple(sorted(each.shape)) for each in saved}
