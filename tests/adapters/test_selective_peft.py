"""LoRA or IA3 beside some of the model's own weights is a folder that stock peft loads exactly."""

import json

import pytest
import torch
import torch.distributed as dist
from peft import PeftModel
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from shardplan import export_model, load_adapted
from shardplan.files.importers.adapters import with_adapter_read
from shardplan.files.saved_adapters import init_from_errors
from tests.adapters.models import HEAD, IA3, QLORA, lora
from tests.adapters.reload import with_stock_peft
from tests.adapters.test_token_rows import ALL_MODELS, EXAMPLES, SHARD, TENSOR, start, whole_weights
from tests.jobs import save_model, share_model, spec_for
from tests.token_records import new_tokens, plan_with_record, save_tokenizer_of_size

IDS = torch.tensor([EXAMPLES[0]]) % 256
ON_Q = lora(targets=["q_proj"])
EMBEDDING, NORM = "model.embed_tokens", "model.norm"
ROWS = new_tokens(0, train=[9, 200])
# The model, the method, the selective targets, the tokenizer section, and what peft's config says.
QUICK = [
    ("llama", lora(), ["embedding", "head", "final_norm"], {}, {"modules_to_save": ["lm_head", EMBEDDING, NORM]}),
    ("tied_llama", lora(), ["head"], {}, {"modules_to_save": ["lm_head", EMBEDDING], "ensure_weight_tying": True}),
    ("llama", ON_Q, ["bias", "head"], ROWS, {"modules_to_save": ["lm_head"], "bias": "all"}),
    ("llama", IA3, ["attention"], {}, {}),
]
MORE = [
    ("llama", ON_Q, ["q_proj"], {}, {"modules_to_save": None, "bias": "lora_only"}),
    ("llama", ON_Q | {"dora": True}, ["attention", "norms"], {}, {"bias": "all"}),
    ("llama", ON_Q, ["k_proj.bias"], {}, {"bias": "none"}),
    ("llama", lora(weight_tying=True, position_strategy="add"), ["bias"], {}, {"bias": "all"}),
    ("tied_llama", lora(targets=["lm_head"]), ["embedding"], {}, {"modules_to_save": None}),
    ("tied_llama", IA3, ["embedding", "norms"], {}, {}),
    ("tied_llama", [lora(), HEAD], ["embedding", "final_norm"], {}, {"modules_to_save": [NORM, "score"]}),
    ("wide_llama", QLORA, ["embedding", "norms"], {}, {"ensure_weight_tying": True}),
    ("gemma2", lora(), ["embedding", "norms"], {}, {"ensure_weight_tying": True}),
    ("gpt2", lora(), ["embedding", "wpe", "bias"], {}, {"ensure_weight_tying": True, "bias": "all"}),
    ("gpt2", IA3, ["bias"], ROWS, {}),
    ("biased_head", lora(), ["bias"], ROWS, {"bias": "all"}),
    ("granitemoe", lora(), ["router", "norms", "embedding"], {}, {}),
    ("qwen3_moe", lora(), ["gate", "mlp"], {}, {}),
    ("qwen3_moe", ON_Q, ["gate", "mlp"], {}, {}),
    ("gpt_oss", lora(), ["sinks", "down_proj_bias", "router"], {}, {}),
    ("deepseek", lora(), ["gate", "norms"], {}, {}),
    ("mamba", lora(targets=["in_proj"]), ["A_log", "conv1d", "dt_proj", "embedding"], {}, {}),
]


def entries(method, targets):
    return [*(method if isinstance(method, list) else [method]), {"scheme": "selective", "targets": targets}]


@torch.no_grad()
def perturbed(sharded):
    torch.manual_seed(0)
    for weight in sharded.trainable.values():
        weight.add_(torch.randn_like(weight), alpha=0.05)
    return sharded


@torch.no_grad()
def assert_exact_in_peft(folder, parallel, model, method, targets, tokenizer, settings):
    adapter = entries(method, targets)
    sharded = perturbed(start(folder, parallel, adapter, tokenizer))
    export_model(sharded, folder / "out", folder)
    with sharded.evaluating():
        expected = sharded.module(input_ids=IDS).logits
    again = start(folder, parallel, [entry | {"init_from": "out"} for entry in adapter], tokenizer)
    assert list(init_from_errors(again.plan, folder)) == []
    torch.testing.assert_close(whole_weights(again), whole_weights(sharded), rtol=0, atol=0)
    if dist.get_rank() > 0:
        return

    def assert_same_logits(loaded):
        logits = loaded(input_ids=IDS).logits
        assert (logits - (expected[:, -1] if logits.ndim == 2 else expected)).abs().max() < 1e-4

    config = json.loads((folder / "out/adapter_config.json").read_text())
    assert {key: config[key] for key in settings} == settings
    assert_same_logits(load_adapted(folder / "out"))
    assert_same_logits(stock := with_stock_peft(folder / "out", expected))
    # peft rounds a merge into 4-bit weights, and has no merge into a tied head or for positions without a bias.
    if method != QLORA and "lm_head" not in str(method) and "position_strategy" not in method:
        assert_same_logits(merged := stock.merge_and_unload())
        if config["task_type"] == "CAUSAL_LM":
            merged.save_pretrained(folder / "merged")
            assert_same_logits(AutoModelForCausalLM.from_pretrained(folder / "merged"))


@pytest.mark.parametrize(
    "case", [*QUICK, *(pytest.param(case, marks=pytest.mark.slow) for case in MORE)], ids=lambda case: str(case[:3:2])
)
def test_stock_peft_gives_the_trained_logits(tmp_path, one_process, case):
    save_model(tmp_path / "model", ALL_MODELS[case[0]])
    save_tokenizer_of_size(tmp_path / "model")
    assert_exact_in_peft(tmp_path, {}, *case)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("parallel", [SHARD, TENSOR], ids=str)
def test_a_tie_is_found_in_a_sharded_model(tmp_path, parallel):
    share_model(tmp_path / "model", "tied_llama")
    assert_exact_in_peft(tmp_path, parallel, *QUICK[1])


def test_the_folder_is_a_config_to_go_on_from_and_peft_can_turn_it_off(tmp_path, one_process):
    base = save_model(tmp_path / "model", "tied_llama")
    before = base(IDS).logits
    first = perturbed(start(tmp_path, {}, entries(ON_Q, ["embedding", "norms"]), {}))
    export_model(first, tmp_path / "out", tmp_path)
    assert not (tmp_path / "out/shardplan_adapter.safetensors").exists()
    spec, notes = with_adapter_read(spec_for(adapter={"file": "out", "init_from": "out"}), tmp_path)
    again = start(tmp_path, {}, spec.adapter, {})
    assert (notes, list(init_from_errors(again.plan, tmp_path))) == ((), [])
    torch.testing.assert_close(whole_weights(again), whole_weights(first), rtol=0, atol=0)
    with (stock := PeftModel.from_pretrained(base, tmp_path / "out")).disable_adapter():
        assert stock(IDS).logits.equal(before)


def test_a_start_that_would_drop_a_trained_base_layer_is_refused(tmp_path, one_process):
    save_model(tmp_path / "model", "tied_llama")
    export_model(start(tmp_path, {}, entries(ON_Q, ["q_proj"]), {}), tmp_path / "out", tmp_path)
    (error,) = init_from_errors(plan_with_record(tmp_path, adapter=ON_Q | {"init_from": "out"}), tmp_path)
    assert "q_proj.base_layer.weight, which would be lost" in error.message


def test_a_folder_without_pefts_files_still_opens(tmp_path, one_process):
    """Format 1 stored these adapters only under their own names."""
    save_model(tmp_path / "model", "tied_llama")
    adapter = entries(ON_Q, ["embedding"])
    first = perturbed(start(tmp_path, {}, adapter, {}))
    export_model(first, tmp_path / "out", tmp_path)
    for file in (tmp_path / "out").glob("adapter_*"):
        file.unlink()
    trained = {name: weight.detach() for name, weight in whole_weights(first).items() if name in first.trainable}
    save_file(trained, tmp_path / "out/shardplan_adapter.safetensors")
    again = start(tmp_path, {}, [entry | {"init_from": "out"} for entry in adapter], {})
    torch.testing.assert_close(whole_weights(again), whole_weights(first), rtol=0, atol=0)
    assert load_adapted(tmp_path / "out").lm_head.weight.equal(trained[f"{EMBEDDING}.weight"])
