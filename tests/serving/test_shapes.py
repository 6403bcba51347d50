import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardplan.compiler.serving.needs import Needs
from shardplan.compiler.serving.verdicts import judge_all
from shardplan.schemas.base import GIB
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.serving.shapes import load_shape, shape_of
from tests.serving import configs as c


def quantized(config, **settings):
    return shape_of(config | {"quantization_config": settings}).quantization


def test_a_width_that_no_layer_uses_is_not_a_rule():
    assert shape_of(c.QWEN3_30B).dense is None
    assert shape_of(c.DEEPSEEK_V3).dense.layers == 3


def test_a_nested_config_with_alternating_layers():
    shape = shape_of({"text_config": c.LLAMA4_SCOUT["text_config"] | {"interleave_moe_layer_step": 2}})
    assert (shape.dense.width, shape.dense.layers) == (16384, 24)
    assert (shape.experts.width, shape.experts.shared_width, shape.experts.layers) == (8192, 8192, 24)


@pytest.mark.parametrize(("kind", "context"), [("llama3", 131_072), ("yarn", 262_144)])
def test_only_some_rope_factors_extend_the_context(kind, context):
    scaling = {"rope_type": kind, "factor": 32, "original_max_position_embeddings": 8192}
    assert shape_of(c.QWEN3_30B | {"max_position_embeddings": 131_072, "rope_scaling": scaling}).context == context


def test_experts_in_fp4_need_no_whole_fp8_blocks():
    def is_valid(config):
        verdicts = judge_all(shape_of(config), [8], Needs())
        return not any(found.code == "quantization-block" for each in verdicts for found in each.diagnostics)

    config = c.QWEN3_30B | c.FP8 | {"moe_intermediate_size": 640}
    assert (is_valid(config), is_valid(config | {"expert_dtype": "fp4"})) == (False, True)


def test_older_spellings():
    shape = shape_of({"n_embd": 768, "n_head": 12, "n_layer": 12, "vocab_size": 50257, "multi_query": True})
    assert (shape.attention.heads, shape.attention.kv_heads, shape.dense.width, shape.unknown) == (12, 1, 3072, ())


@pytest.mark.parametrize(
    ("settings", "multiples"),
    [
        ({"quant_method": "fp8"}, (1, 1)),
        ({"quant_method": "fp8", "weight_block_size": [64, 128]}, (64, 128)),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, (4, 1)),
        ({"quant_method": "awq", "w_bit": 4, "q_group_size": 64}, (8, 64)),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, (1, 16)),
        ({"config_groups": {"a": {"weights": {"num_bits": 4, "type": "int", "group_size": 32}}}}, (8, 32)),
        ({"config_groups": {"a": {"weights": {"num_bits": 8, "block_structure": [128, 128]}}}}, (128, 128)),
    ],
)
def test_weight_formats(settings, multiples):
    stored = quantized(c.LLAMA_8B, **settings)
    assert (stored.output_multiple, stored.input_multiple) == multiples


def test_an_unknown_format_is_an_unknown_size():
    (unknown,) = shape_of(c.LLAMA_8B | {"quantization_config": {"quant_method": "novel"}}).unknown
    assert "novel" in unknown


@pytest.mark.parametrize(
    ("excluded", "exempt"),
    [
        (["gate", "lm_head", "model.layers.3.mlp.gate", "visual.*"], set()),
        (["re:.*self_attn.*", r"re:.*shared_experts\.(gate|up|down)_proj$"], {"attention", "shared"}),
        (["model.layers.0.mlp.down_proj"], set()),
        (["model.layers.0.", "model.layers.1.", "model.layers.2."], {"dense"}),
        ([f"model.layers.{index}.self_attn*" for index in range(61)], {"attention"}),
    ],
)
def test_a_part_is_exempt_only_if_all_its_layers_are(excluded, exempt):
    stored = quantized(c.DEEPSEEK_V3, quant_method="fp8", ignore=excluded)
    assert {"attention", "dense", "shared", "experts"} - set(stored.parts) == exempt


def test_the_quantisation_file_beside_the_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(c.QWEN3_30B))
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4", "group_size": 16}}')
    assert load_shape(".", tmp_path).quantization.bits == 4.5


def test_other_json_is_not_a_model(tmp_path):
    (tmp_path / "tokenizer.json").write_text('{"version": "1.0"}')
    with pytest.raises(ShardplanError, match="none of the sizes"):
        load_shape("tokenizer.json", tmp_path)


MODELS = [c.GPT_OSS, c.DEEPSEEK_V32, c.DEEPSEEK_V4, c.NEMOTRON_NANO, c.QWEN35, c.QWEN25_VL_72B_AWQ]
JUNK = [None, 0, -1, 1, 1.5, True, "", "text", [], [1, 2], [[]], {}, {"a": 1}, 10**400, float("inf"), float("nan")]


@settings(derandomize=True, deadline=None, max_examples=400)
@given(st.data())
def test_any_value_in_a_config_gives_verdicts(data):
    config = data.draw(st.sampled_from(MODELS))
    shape = shape_of(config | {data.draw(st.sampled_from(sorted(config))): data.draw(st.sampled_from(JUNK))})
    for found in judge_all(shape, [1, 2], Needs(memory_bytes=80 * GIB, context=100)):
        assert found.capacity is not None or not found.valid or shape.unknown


def test_experts_beside_an_mlp_are_not_excluded_with_it():
    config = c.QWEN3_30B | {"enable_moe_block": True}
    stored = quantized(config, quant_algo="NVFP4", ignore=["model.layers.*.mlp*"])
    assert (shape_of(config).dense.layers, stored.parts) == (48, ("attention", "experts"))


@pytest.mark.parametrize(("symmetric", "bits"), [(True, 4.5), (False, 4.625)])
def test_only_asymmetric_integers_have_zero_points(symmetric, bits):
    weights = {"num_bits": 4, "type": "int", "group_size": 32, "symmetric": symmetric}
    assert quantized(c.LLAMA_8B, config_groups={"a": {"weights": weights}}).bits == bits


def test_layers_that_share_an_index_have_none_of_their_own():
    assert shape_of(c.GLM5 | {"indexer_types": ["full", "shared", "shared"] * 26}).layer_kinds.count("I") == 26


def test_the_configs_own_description_hides_the_file_beside_it():
    beside = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
    assert [shape_of(config, beside).has_fp8_cache for config in (c.LLAMA_8B, c.LLAMA_8B | c.FP8)] == [True, False]


def test_listed_formats_may_refine_an_fp8_checkpoint():
    listed = {f"layers.{index}.ffn.experts": {"quant_algo": "NVFP4"} for index in range(43)}
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": listed, "ignore": ["*.attn.*"]}
    stored = quantized(c.DEEPSEEK_V4, **c.FP8["quantization_config"], **settings)
    assert [stored.storage(part).name for part in ("attention", "shared", "experts")] == ["fp8", "fp8", "nvfp4"]
