import json

import pytest

from shardplan import ShardplanError
from shardplan.compiler.compile import compile_plan
from shardplan.models.locks import load_lock
from shardplan.schemas.graph.modules import Linear
from shardplan.schemas.graph.probe import LogitTransform
from shardplan.schemas.names import generalize, leaf_of
from shardplan.schemas.spec import Model
from tests.jobs import CONFIGS, plan_for, spec_for, write_config

LLAMA = CONFIGS["llama"]
PLAIN = LogitTransform()


def graph_of(folder, model, **changes):
    return load_lock(Model(source="."), write_config(folder, model, **changes)).graph


@pytest.mark.parametrize(
    ("model", "batching", "eager", "logits"),
    [
        ("llama", "packed", False, PLAIN),
        ("gpt2", "packed", False, PLAIN),
        ("mistral", "packed", False, PLAIN),
        ("gemma2", "packed", True, LogitTransform(cap=30)),
        ("gpt_oss", "packed", True, PLAIN),
        ("granitemoe", "packed", False, LogitTransform(scale=0.3333333)),
        pytest.param("bloom", "padded", True, PLAIN, id="alibi"),
        pytest.param("mamba", "padded", True, PLAIN, id="state-space"),
        pytest.param({"model_type": "lfm2", "full_attn_idxs": [1]}, "packed", False, PLAIN, id="convolution"),
        pytest.param({"model_type": "qwen3_next"}, "packed", False, PLAIN, id="linear-attention"),
        pytest.param({"model_type": "bart"}, "padded", False, PLAIN, id="absolute-positions"),
        pytest.param({"model_type": "llama4_text"}, "padded", False, PLAIN, id="chunked-mask"),
    ],
)
def test_the_probe_finds_the_exact_fast_path(tmp_path, model, batching, eager, logits):
    probe = graph_of(tmp_path, model).probe
    assert (probe.batching, probe.eager_attention, probe.logits) == (batching, eager, logits)


def test_the_probe_finds_position_tables_and_models_that_look_ahead(tmp_path):
    assert graph_of(tmp_path, "llama").probe.reserved_positions is None
    assert graph_of(tmp_path, "gpt2").probe.reserved_positions == 0
    assert graph_of(tmp_path, {"model_type": "roberta"}, is_decoder=True).probe.reserved_positions == 2
    assert not graph_of(tmp_path, {"model_type": "roberta"}).probe.causal


@pytest.mark.parametrize(
    ("model", "roles"),
    [
        (
            "llama",
            {
                "attention_qkv": "k_proj q_proj v_proj",
                "attention_dense": "o_proj",
                "mlp_fc1": "gate_proj up_proj",
                "mlp_fc2": "down_proj",
            },
        ),
        ("gpt2", {"attention_qkv": "c_attn", "attention_dense": "c_proj", "mlp_fc1": "c_fc", "mlp_fc2": "c_proj"}),
        (
            "bloom",
            {
                "attention_qkv": "query_key_value",
                "attention_dense": "dense",
                "mlp_fc1": "dense_h_to_4h",
                "mlp_fc2": "dense_4h_to_h",
            },
        ),
        ("mamba", {"mixer": "in_proj"}),
    ],
)
def test_roles(tmp_path, model, roles):
    layers = [module for module in graph_of(tmp_path, model).modules if isinstance(module, Linear) and module.role]
    found = {
        layer.role: " ".join(sorted({leaf_of(each.name) for each in layers if each.role == layer.role}))
        for layer in layers
    }
    assert found == roles


def test_units_are_derived_for_gpt2(tmp_path):
    write_config(tmp_path / "model", "gpt2")
    units = [unit.name for unit in plan_for(tmp_path, {"shard": 2}).layout.units]
    assert units == ["transformer.wte+transformer.ln_f+lm_head", "transformer.h.0", "transformer.h.1", "<root>"]


def test_a_partial_gradient_that_the_declared_plan_forgets_is_summed(tmp_path):
    write_config(tmp_path / "model", LLAMA, model_type="apertus")
    plan = plan_for(tmp_path, {"tensor": 2}, sharding={"sequence_parallel": False})
    summed = {generalize(each.name) for each in plan.layout.parameters if each.summed_over}
    assert "model.layers.*.mlp.act_fn.alpha_p" in summed
    assert "model.layers.*.attention_layernorm.weight" not in summed


def test_a_style_that_breaks_the_data_flow_is_refused(tmp_path):
    write_config(tmp_path / "model", "llama")
    with pytest.raises(AssertionError, match="k_proj, which is not colwise"):
        plan_for(tmp_path, {"tensor": 2}, sharding={"tensor": {"model.layers.*.self_attn.k_proj": "replicate"}})


def test_a_cut_through_a_mean_is_refused(tmp_path):
    write_config(tmp_path / "model", {"model_type": "gemma3n_text"})
    spec = spec_for({"tensor": 2})
    errors = compile_plan(spec, load_lock(spec.model, tmp_path, traces=False)).failure()
    assert any("mean over its whole width" in each.message for each in errors)


def test_a_whole_gradient_cannot_be_summed_again(tmp_path):
    write_config(tmp_path / "model", "qwen3")
    rules = {"model.layers.*.input_layernorm": "replicated_with_grad_allreduce"}
    with pytest.raises(AssertionError, match="already whole"):
        plan_for(tmp_path, {"tensor": 2}, sharding={"tensor": rules})


def test_an_index_without_its_files_is_not_weights(tmp_path):
    (write_config(tmp_path, "llama") / "model.safetensors.index.json").write_text(
        '{"weight_map": {"a": "1.safetensors"}}'
    )
    assert not load_lock(Model(source="."), tmp_path).source.has_weights
    (tmp_path / "1.safetensors").touch()
    assert load_lock(Model(source="."), tmp_path).source.has_weights


def test_a_vision_tower_is_frozen(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    write_config(tmp_path / "model", {"model_type": "llava", "text_config": LLAMA, "vision_config": vision})
    plan = plan_for(tmp_path, {"shard": 2})
    assert plan.forward.batching == "packed"
    for parameter in plan.layout.parameters:
        assert parameter.trainable == parameter.name.startswith(("model.language_model", "lm_head")), parameter.name


def test_remote_code_runs_only_when_allowed(tmp_path):
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    write_config(tmp_path, LLAMA, model_type="own_llama", auto_map=auto_map)
    (tmp_path / "own.py").write_text(f"""
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM
Path({str(tmp_path / "ran")!r}).touch()
class OwnConfig(LlamaConfig):
    model_type = "own_llama"
class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
""")
    with pytest.raises(ShardplanError) as refusal:
        load_lock(Model(source="."), tmp_path)
    assert refusal.value.diagnostics[0].code == "remote-code"
    assert not (tmp_path / "ran").exists()
    graph = load_lock(Model(source=".", trust_remote_code=True), tmp_path).graph
    assert (graph.architecture, graph.remote_code, graph.probe.batching) == ("OwnModel", True, "packed")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "no model_type"),
        ({"model_type": "lama"}, "does not know"),
        ({"model_type": "t5"}, "not a causal language model"),
        (LLAMA | {"hidden_size": "wide"}, "cannot build"),
        (LLAMA | {"num_hidden_layers": 10**9}, "past the limit"),
    ],
)
def test_a_config_that_cannot_be_built_says_why(tmp_path, config, message):
    with pytest.raises(ShardplanError, match=message):
        graph_of(tmp_path, config)


def test_quantisation_is_read_from_the_side_file_too(tmp_path):
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    assert graph_of(tmp_path, "llama").quantization.method == "ModelOpt NVFP4"
