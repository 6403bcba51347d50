"""Adapters that are read from peft's and NeMo's configs, and folders to start from."""

import json

import pytest
from peft import IA3Config, LoraConfig, get_peft_model

from shardplan import ShardplanError, compile_spec
from shardplan.files.importers.adapters import with_adapter_read
from tests.jobs import plan_for, save_model, spec_for, untraced, write_config

NEMO = """
trainer: {devices: '${oc.env:GPUS}'}
model:
  restore_from_path: ???
  peft:
    peft_scheme: %s
    restore_from_path: null
    lora_tuning:
      adapter_dim: 6
      alpha: ${model.peft.lora_tuning.adapter_dim}
      adapter_dropout: 0.1
      layer_selection: [2]
      weight_tying: False
      position_embedding_strategy: null
      %s
    adapter_tuning: {type: parallel_adapter, adapter_dim: '${..lora_tuning.adapter_dim}', norm_position: null}
    p_tuning: {virtual_tokens: 5}
    mlp_head_tuning: {out_features: 2}
    ia3_tuning: {layer_selection: []}
    selective_tuning: {tunable_base_param_names: [self_attention, word_embeddings]}
"""


def read(folder, text):
    (folder / "theirs").write_text(text)
    spec, notes = with_adapter_read(spec_for(adapter={"file": "theirs"}), folder)
    return [adapter.model_dump(exclude_defaults=True) for adapter in spec.adapter], notes


def refused(folder, text):
    with pytest.raises(ShardplanError) as raised:
        read(folder, text)
    return [(each.code, each.path.rpartition(".")[2]) for each in raised.value.diagnostics]


NEMO_LORA = {"rank": 6, "alpha": 6, "dropout": 0.1, "layers": (1,), "dropout_position": "post", "init_a": "normal"}
NEMO_LORA |= {"variant": "nemo", "targets": ("attention_qkv",)}


@pytest.mark.parametrize(
    ("scheme", "expected"),
    [
        ("lora", [NEMO_LORA]),
        ("qlora", [NEMO_LORA | {"scheme": "qlora", "quantize": "targets"}]),
        ("adapter", [{"scheme": "adapter", "rank": 6, "norm_position": None}]),
        ("ia3", [{"scheme": "ia3"}]),
        ("ptuning", [{"scheme": "ptuning", "virtual_tokens": 5}]),
        ("selective", [{"scheme": "selective", "targets": ("attention", "embedding")}]),
        ("'mlp_head, lora'", [{"scheme": "mlp_head", "out_features": 2}, NEMO_LORA]),
        ("none", []),
        ("null", []),
    ],
)
def test_nemo(tmp_path, scheme, expected):
    assert read(tmp_path, NEMO % (scheme, "")) == (expected, ())


def test_a2a_gets_a_note_in_the_plan(tmp_path):
    save_model(tmp_path / "model", "llama")
    (tmp_path / "nemo.yaml").write_text(NEMO % ("lora", "a2a_experimental: true"))
    (note,) = plan_for(tmp_path, adapter={"file": "nemo.yaml"}).diagnostics
    assert (note.severity, "a2a_experimental" in note.message) == ("note", True)


@pytest.mark.parametrize(
    ("scheme", "line", "expected"),
    [
        ("lroa", "", ("adapter-option", "peft_scheme")),
        ("lora", "gather_output: true", ("adapter-option", "gather_output")),
        ("lora", "dropout_position: middle", ("invalid-value", "dropout_position")),
        ("lora", "row_init_method: ones", ("invalid-value", "row_init_method")),
        ("lora", "variant: ${model.nowhere}", ("adapter-option", "variant")),
        ("lora", "variant: ${.variant}", ("adapter-option", "variant")),
        ("lora", "variant: ${oc.env:HOME}", ("adapter-option", "variant")),
        ("lora", "target_modules: ['${.target_modules}', '${.target_modules}']", ("adapter-option", "target_modules")),
    ],
)
def test_nemo_options_are_never_dropped(tmp_path, scheme, line, expected):
    assert refused(tmp_path, NEMO % (scheme, line)) == [expected]


def test_nemo_counts_layers_from_one(tmp_path):
    assert refused(tmp_path, (NEMO % ("lora", "")).replace("[2]", "[0]")) == [("adapter-option", "layer_selection")]


def peft_file(folder, config):
    config.save_pretrained(folder)
    return (folder / "adapter_config.json").read_text()


@pytest.mark.parametrize(
    ("model", "config"),
    [
        ("llama", LoraConfig(target_modules=["q_proj", "v_proj"], layers_to_transform=1, use_dora=True)),
        ("llama", LoraConfig(r=3, lora_alpha=5, target_modules=r".*\.mlp\..*_proj", exclude_modules=["up_proj"])),
        ("llama", LoraConfig(target_modules="all-linear", modules_to_save=["lm_head"], use_rslora=True)),
        ("llama", LoraConfig(target_modules=["q_proj"], bias="all")),
        ("gpt2", LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)),
        ("qwen3_moe", LoraConfig(target_modules=[], target_parameters=["experts.gate_up_proj", "experts.down_proj"])),
        ("llama", IA3Config(target_modules=["k_proj", "v_proj", "down_proj"], feedforward_modules=["down_proj"])),
    ],
)
def test_a_peft_folder_gives_the_same_adapter_and_can_be_started_from(tmp_path, model, config):
    theirs = get_peft_model(save_model(tmp_path / "model", model), config)
    theirs.save_pretrained(tmp_path / "old", save_embedding_layers=False)
    plan = plan_for(tmp_path, adapter={"file": "old", "init_from": "old"})
    assert plan.summary.trainable_parameters == theirs.get_nb_trainable_parameters()[0]


@pytest.mark.parametrize(
    "option",
    [{"rank_pattern": {"q_proj": 2}}, {"init_lora_weights": "pissa"}, {"bias": "lora_only"}, {"peft_type": "VERA"}],
)
def test_peft_options_are_never_dropped(tmp_path, option):
    config = json.loads(peft_file(tmp_path, LoraConfig(target_modules=["q_proj"]))) | option
    assert refused(tmp_path, json.dumps(config, indent=2)) == [("adapter-option", *option)]


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"rank": 4}, "(8, 32), not (4, 32)"),
        ({"alpha": 16}, "alpha 8"),
        ({"targets": ["q_proj"]}, "would be lost"),
        ({"targets": ["attention"]}, "lacks"),
        ({"init_from": "model"}, "no readable adapter_model.safetensors"),
    ],
)
def test_check_finds_a_start_that_does_not_suit(tmp_path, change, problem):
    theirs = get_peft_model(save_model(tmp_path / "model", "llama"), LoraConfig(target_modules=["q_proj", "v_proj"]))
    theirs.save_pretrained(tmp_path / "old")
    adapter = {"rank": 8, "targets": ["q_proj", "v_proj"], "init_from": "old"} | change
    (found,) = compile_spec(spec_for(adapter=adapter), tmp_path).failure()
    assert (found.code, problem in found.message) == ("bad-adapter", True), found


@pytest.mark.parametrize(
    ("model", "saved", "adapter", "problem"),
    [
        ("llama", {"modules_to_save": ["lm_head"]}, {}, "lm_head.weight, which would be lost"),
        ("tied_llama", {"modules_to_save": ["embed_tokens", "lm_head"]}, None, "separate values"),
        ("llama", {}, {"variant": "nemo"}, "separate values"),
    ],
)
def test_check_finds_a_start_that_would_lose_weights(tmp_path, model, saved, adapter, problem):
    theirs = get_peft_model(
        save_model(tmp_path / "model", model), LoraConfig(target_modules=["q_proj", "v_proj"], **saved)
    )
    for parameter in theirs.parameters():
        parameter.data.normal_()
    theirs.save_pretrained(tmp_path / "old")
    written = {"file": "old"} if adapter is None else {"rank": 8, "targets": ["q_proj", "v_proj"], **adapter}
    found = compile_spec(spec_for(adapter=written | {"init_from": "old"}), tmp_path).failure()
    assert problem in found[0].message, found


def test_an_adapter_that_a_fused_kernel_would_skip_is_refused(tmp_path):
    write_config(tmp_path / "model", "mamba")
    spec = spec_for(adapter={"targets": ["in_proj", "out_proj"], "scheme": "lora"})
    with untraced():
        (found,) = compile_spec(spec, tmp_path).failure()
    assert "exclude: [out_proj]" in found.hint


def test_the_default_targets_leave_out_the_output_layer_of_any_mamba_mixer(tmp_path):
    sizes = {"mamba_n_heads": 4, "mamba_d_state": 8, "shared_intermediate_size": 48}
    write_config(tmp_path / "model", "granitemoe", model_type="granitemoehybrid", **sizes)
    with untraced():
        (lora,) = compile_spec(spec_for(adapter={"scheme": "lora"}), tmp_path).unwrap().adapters
    assert {name.rpartition(".")[2] for name in lora.modules if ".mamba." in name} == {"in_proj"}


def test_a_missing_file_does_not_hide_other_errors(tmp_path):
    write_config(tmp_path / "model", "llama")
    found = compile_spec(spec_for({"tensor": 4}, adapter={"file": "absent.yaml"}), tmp_path).failure()
    assert [each.path for each in found] == ["adapter.file", "parallel.tensor"]
