"""Jobs that start from a checkpoint in bitsandbytes' 4 bits, as transformers saves it."""

import json
import re

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from bitsandbytes.nn import Linear4bit
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Conv1D

from shardplan import apply_plan, check_file, export_model, load_adapted
from shardplan.runtime.weights.files import WeightFiles
from shardplan.schemas.graph import Quantization
from tests.adapters.models import MODELS, QLORA, lora
from tests.jobs import plan_for, save_model, spec_for

IDS = torch.tensor([[5, 9, 200, 17, 33, 4, 81]])
NF4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
DYNAMIC = NF4 | {"llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp"], "bnb_4bit_quant_storage": "bfloat16"}


def in_fp32(values, state):
    state.dtype = torch.float32
    return dequantize_4bit(values, state)


@torch.no_grad()
def save_in_4_bits(folder, model, settings):
    """Writes `model`, and as `plain` the same values at full width."""
    plain = save_model(folder / "plain", MODELS[model])
    config = BitsAndBytesConfig(load_in_4bit=True, **settings)
    quantized = AutoModelForCausalLM.from_pretrained(folder / "plain", quantization_config=config, device_map="cpu")
    quantized.save_pretrained(folder / "model")
    for name, layer in quantized.named_modules():
        if isinstance(layer, Linear4bit):
            rows, own = in_fp32(layer.weight.data, layer.weight.quant_state), plain.get_submodule(name)
            own.weight.copy_(rows.T if isinstance(own, Conv1D) else rows)
    plain.save_pretrained(folder / "plain")


def save_experts_in_4_bits(folder, model, settings):
    """As transformers did while each expert had linear layers of its own. One expert is left at full width."""
    save_in_4_bits(folder, model, settings)
    stored, plain = (load_file(folder / name / "model.safetensors") for name in ("model", "plain"))
    for key in (key for key in plain if re.search(r"experts\.\d", key) and "1.mlp.experts.3.down" not in key):
        stored[key], state = quantize_4bit(plain[key], compress_statistics=True, quant_type="nf4")
        stored |= {f"{key}.{name}": part.clone() for name, part in state.as_dict(packed=True).items()}
        plain[key] = in_fp32(stored[key], state)
    for name, tensors in (("model", stored), ("plain", plain)):
        save_file(
            {key: each.clone() for key, each in tensors.items()}, folder / name / "model.safetensors", {"format": "pt"}
        )


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("save", "model", "settings", "parallel", "adapter", "packed"),
    [
        (save_in_4_bits, "wide_llama", DYNAMIC, {"tensor": 2}, QLORA, 11),
        slow(save_in_4_bits, "wide_llama", NF4, {"shard": 2}, QLORA | {"dora": True}, 14),
        slow(save_in_4_bits, "gpt2", {}, {"shard": 2}, QLORA | {"quantize": "targets", "targets": ["mlp"]}, 4),
        slow(save_in_4_bits, "llama", NF4 | {"llm_int8_skip_modules": []}, {"tensor": 2}, lora(), 0),
        slow(save_in_4_bits, "qwen3_moe", NF4, {"shard": 2}, QLORA, 8),
        slow(save_experts_in_4_bits, "qwen3_moe", NF4, {"shard": 2, "expert": 2}, QLORA, 11),
    ],
)
def test_the_model_has_exactly_the_stored_values(tmp_path, save, model, settings, parallel, adapter, packed):
    with pytest.MonkeyPatch.context() as patch:  # or `save_pretrained` would wait for the other rank
        patch.setattr(torch.distributed, "is_initialized", lambda: False)
        if torch.distributed.get_rank() == 0:
            save(tmp_path, model, settings)
    torch.distributed.barrier()
    plan = plan_for(tmp_path, parallel, adapter=adapter | {"merge": True})
    assert sum(each.unpacked is not None for each in plan.layout.parameters) == packed
    assert ("dequantized" in [each.code for each in plan.diagnostics]) == (not packed)
    sharded, plain = apply_plan(plan, tmp_path), AutoModelForCausalLM.from_pretrained(tmp_path / "plain")
    export_model(sharded, tmp_path / "out", tmp_path)
    # B is still zero, so merging adds nothing.
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(merged.state_dict(), plain.state_dict(), rtol=3e-7 if "dora" in adapter else 0, atol=0)
    with sharded.evaluating():
        for each in (sharded.module, load_adapted(tmp_path / "out/adapter")):
            torch.testing.assert_close(each(input_ids=IDS).logits, plain(IDS).logits, rtol=1e-4, atol=1e-4)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("four_bit")
    save_in_4_bits(folder, "wide_llama", DYNAMIC)
    return folder


def test_any_part_of_a_weight_is_that_of_the_whole(saved):
    files = WeightFiles([saved / "model/model.safetensors"], Quantization(method="bitsandbytes"))
    plain = load_file(saved / "plain/model.safetensors")
    assert files.keys() == plain.keys()
    key = "model.layers.0.mlp.down_proj.weight"
    assert files.read(key).equal(plain[key])
    assert files.read(key, (range(5, 18), range(3, 70))).equal(plain[key][5:18, 3:70])


KEY = "model.layers.0.self_attn.q_proj.weight"
STATE = f"{KEY}.quant_state.bitsandbytes__nf4"


def as_bytes(text):
    return torch.tensor(list(text.encode()), dtype=torch.uint8)


def with_longer_blocks(tensors):
    values, state = quantize_4bit(torch.ones(64, 64), blocksize=128, compress_statistics=True, quant_type="nf4")
    tensors |= {KEY: values} | {f"{KEY}.{name}": part for name, part in state.as_dict(packed=True).items()}


@pytest.mark.parametrize(
    ("change", "adapter", "message"),
    [
        (lambda tensors: None, QLORA, None),
        (lambda tensors: tensors.pop(f"{KEY}.nested_absmax"), QLORA, "nested_absmax is missing"),
        (lambda tensors: tensors.update({KEY: tensors[KEY][:100].clone()}), lora(), "has 200 bytes, and not 2,048"),
        (lambda tensors: tensors.update({STATE: as_bytes("[1]")}), QLORA, "its quant_state is damaged"),
        (with_longer_blocks, QLORA, "has blocks of 128 values"),
        (with_longer_blocks, lora(), None),
        (lambda tensors: None, QLORA | {"bits": 8}, "the checkpoint is in 4 bits"),
    ],
)
def test_check_reads_the_headers(saved, tmp_path, change, adapter, message):
    tensors = load_file(saved / "model/model.safetensors")
    change(tensors)
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_bytes((saved / "model/config.json").read_bytes())
    save_file(tensors, tmp_path / "model/model.safetensors")
    (tmp_path / "job.yaml").write_text(
        json.dumps(spec_for(adapter=adapter).model_dump(mode="json", exclude_unset=True))
    )
    errors = [each.message for each in check_file(tmp_path / "job.yaml").diagnostics if each.severity == "error"]
    assert [message in each for each in errors] == ([True] if message else []), errors


@pytest.mark.slow
def test_without_weights_the_config_says_which_layers_are_in_4_bits(saved, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_bytes((saved / "model/config.json").read_bytes())
    assert plan_for(tmp_path, adapter=QLORA).adapters == plan_for(saved, adapter=QLORA).adapters


@pytest.mark.slow
@pytest.mark.usefixtures("one_process")
def test_a_real_checkpoint_keeps_its_values(tmp_path):
    config = BitsAndBytesConfig(load_in_4bit=True, **DYNAMIC)
    stock = AutoModelForCausalLM.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M", quantization_config=config, device_map="cpu"
    )
    stock.save_pretrained(tmp_path / "model")
    layers = {name: each.weight for name, each in stock.named_modules() if isinstance(each, Linear4bit)}
    sharded = apply_plan(plan_for(tmp_path, adapter=QLORA), tmp_path)
    assert set(sharded.plan.adapters[0].quantized) == layers.keys() and len(layers) == 30 * 7 - 3
    for name, stored in layers.items():
        assert sharded.module.get_submodule(name).base_layer.weight.equal(in_fp32(stored.data, stored.quant_state)), (
            name
        )
