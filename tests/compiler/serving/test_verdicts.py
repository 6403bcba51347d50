"""Mappings that simpler rules get wrong, and those that users have reported."""

import pytest

from shardplan.compiler.serving.needs import Needs
from shardplan.compiler.serving.verdicts import candidates, diagnostics_for, judge_all
from shardplan.schemas.serving import parse_mapping
from shardplan.serving.shapes import shape_of
from tests.serving import configs as c
from tests.serving.verdicts import codes, verdict


@pytest.mark.parametrize(
    ("label", "sizes"),
    [
        ("TP=8", (8, 1, 1, 8)),
        ("TEP=8", (8, 8, 1, 8)),
        ("DEP=8", (1, 8, 8, 8)),
        ("TP=8,PP=2", (8, 1, 1, 16)),
        ("TEP=4,DP=2", (4, 8, 2, 8)),
        ("TP=4,DP=2,PP=3", (4, 1, 2, 24)),
        ("DEP=4,PP=2", (1, 4, 4, 8)),
    ],
)
def test_sizes_of_a_mapping(label, sizes):
    mapping = parse_mapping(label.lower())
    assert mapping.label == label
    assert (mapping.tensor_size, mapping.expert_split, mapping.attention_dp_size, mapping.devices) == sizes


@pytest.mark.parametrize(
    "label",
    [
        "",
        "8",
        "TP",
        "TP=0",
        "TP=-1",
        "TP=1025",
        "PP=2",
        "TP=2,DEP=2",
        "DEP=2,DP=2",
        "TP=2,PP=2,PP=2",
        "TP=64,PP=17",
        None,
    ],
)
def test_a_mapping_has_one_strategy_and_a_size(label):
    with pytest.raises(ValueError, match="as in TEP=8"):
        parse_mapping(label)


def test_candidates():
    assert [each.label for each in candidates(shape_of(c.LLAMA_8B), 4)] == ["TP=4"]
    assert [each.label for each in candidates(shape_of(c.MIXTRAL), 4)] == ["TP=4", "TEP=4", "DEP=4"]
    assert [each.label for each in candidates(shape_of(c.LLAMA_8B), 16, 8)] == ["TP=16", "TP=8,PP=2"]
    across = [each.label for each in candidates(shape_of(c.MIXTRAL), 8, 4)][3:]
    assert across == ["TP=4,PP=2", "TEP=4,PP=2", "DEP=4,PP=2", "TP=4,DP=2", "TEP=4,DP=2"]


@pytest.mark.parametrize(
    ("config", "label", "engine"),
    [
        pytest.param(c.LLAMA_405B, "TP=16", None, id="replicated heads, dense"),
        pytest.param(c.QWEN3_235B, "TP=8", None, id="replicated heads, experts sharded"),
        pytest.param(c.QWEN3_235B, "TEP=8", None, id="replicated heads, experts whole"),
        pytest.param(c.NEMOTRON_NANO, "TP=4", None, id="replicated heads, hybrid"),
        pytest.param(c.MINIMAX, "TEP=8", None, id="experts found by structure, TEP"),
        pytest.param(c.MINIMAX, "DEP=8", None, id="experts found by structure, DEP"),
        pytest.param(c.DEEPSEEK_V3, "TP=8", None, id="plain TP for latent attention"),
        pytest.param(c.DEEPSEEK_V3, "TP=16", None, id="plain TP down to one block"),
        pytest.param(c.DEEPSEEK_V3, "DEP=24", "vllm", id="uneven experts"),
        pytest.param(c.DEEPSEEK_V3, "TEP=32", "trtllm", id="the engine lowers the MLP's split"),
        pytest.param(c.MIXTRAL, "TP=16", None, id="more GPUs than experts, where nothing forbids it"),
        pytest.param(c.MIMO, "TP=8", "vllm", id="padded keys and values"),
        pytest.param(c.DEEPSEEK_V4, "TEP=8", "vllm", id="compressed attention"),
        pytest.param(c.GPT_OSS, "TP=8", None, id="padded MXFP4"),
        pytest.param(c.NEMOTRON_H | {"n_groups": 1}, "TP=16", None, id="a single Mamba group"),
    ],
)
def test_accepted(config, label, engine):
    found = verdict(config, label, engine)
    assert found.valid
    assert not codes(found, "warning")


SMALL_HEADS = c.dense(2, 2048, 32, 8, 8192, 32000)
BLOCK = "quantization-block"


@pytest.mark.parametrize(
    ("config", "label", "engine", "code", "numbers"),
    [
        pytest.param(c.DEEPSEEK_V3, "DEP=24", "sglang", "expert-count", "256 experts", id="uneven experts"),
        pytest.param(c.QWEN3_30B | c.FP8, "TP=4", "trtllm", BLOCK, "768, split 4 ways, leaves 192", id="expert width"),
        pytest.param(c.GLM5, "TP=32", "vllm", BLOCK, "shared expert width of 2048", id="shared expert"),
        pytest.param(c.DEEPSEEK_V3, "DEP=32", "sglang", BLOCK, "leaves 576", id="DEP shards the dense MLP"),
        pytest.param(c.DEEPSEEK_V3, "DEP=32", "sglang", BLOCK, "leaves 64", id="DEP shards the shared expert"),
        pytest.param(c.PHI3_MEDIUM, "TP=5", "vllm", "vocabulary", "32064", id="vocabulary"),
        pytest.param(c.LLAMA4_SCOUT, "TP=3", None, "query-heads", "40 query heads", id="nested config"),
        pytest.param(c.LLAMA4_SCOUT, "TP=16", None, "query-heads", "40 query heads", id="nested config, replicated"),
        pytest.param(SMALL_HEADS | c.FP8, "TP=8", None, BLOCK, "key/value projection", id="attention and blocks"),
        pytest.param(SMALL_HEADS | c.AWQ, "TP=32", None, BLOCK, "output projection", id="attention and groups"),
        pytest.param(c.QWEN2_7B, "TP=8", None, "query-heads", "28 query heads", id="replication hides query heads"),
        pytest.param(c.QWEN3_235B | c.FP8, "TP=8", None, BLOCK, "leaves 192", id="replication hides blocks"),
        pytest.param(c.NEMOTRON_H, "TP=16", None, "state-space-groups", "8 Mamba groups", id="replication hides Mamba"),
        pytest.param(c.QWEN35 | {"linear_num_key_heads": 4}, "TP=8", None, "state-space-groups", "4 delta", id="delta"),
        pytest.param(c.DEEPSEEK_V4, "TEP=16", "trtllm", "query-heads", "8 output groups", id="output groups"),
        pytest.param(c.QWEN3_VL, "TP=32", "vllm", "vision-tower", "16 heads", id="vision tower"),
        pytest.param(c.LLAMA_8B, "TP=1,PP=33", None, "too-many-stages", "32 layers", id="a stage without a layer"),
        pytest.param(c.QWEN3_30B, "TP=2,DP=2", "trtllm", "unsupported-mapping", "all of a stage", id="partly DP"),
        pytest.param(c.LLAMA_8B, "TEP=2", None, "no-experts", "no experts", id="dense model"),
        pytest.param(c.MIXTRAL, "DEP=16", "vllm", "expert-count", "8 experts", id="a GPU without an expert"),
        pytest.param(c.QWEN3_30B | {"num_experts": 4}, "TP=8", "vllm", "expert-count", "4 experts", id="TP past them"),
    ],
)
def test_rejected(config, label, engine, code, numbers):
    found = verdict(config, label, engine)
    assert not found.valid
    assert any(each.code == code and numbers in each.message for each in found.diagnostics), found


@pytest.mark.parametrize(
    ("config", "engine", "rejected", "code", "valid"),
    [
        pytest.param(c.QWEN3_235B | c.FP8, None, "TP=8", BLOCK, "TEP=8 TP=4", id="vllm-17569"),
        pytest.param(c.QWEN3_30B | c.FP8, None, "TP=4", BLOCK, "TEP=4 DEP=4 TP=2", id="vllm-25292"),
        pytest.param(c.DEEPSEEK_V3, "sglang", "TP=32", BLOCK, "TP=16", id="sglang-3345"),
        pytest.param(c.DEEPSEEK_V3, "vllm", "TP=32", BLOCK, "TP=16 DEP=32", id="vllm-12256"),
        pytest.param(c.MINIMAX, "trtllm", "TP=8", BLOCK, "DEP=8 TP=4", id="trtllm-14613"),
        pytest.param(c.QWEN2_7B, "vllm", "TP=8", "query-heads", "TP=1 TP=2 TP=4", id="vllm-11797"),
        pytest.param(c.QWEN2_7B, "vllm", "TP=7 TP=14", "kv-heads", "TP=4", id="vllm-11797, divisors of 28"),
        pytest.param(c.PHI3_MEDIUM, "vllm", "TP=4", "kv-heads", "TP=2", id="vllm-5951"),
        pytest.param(c.PHI3_MEDIUM, "vllm", "TP=5", "vocabulary", "TP=2", id="vllm-1399"),
        pytest.param(c.GLM47, "vllm", "TP=6", "vocabulary", "TP=2 TP=4 TP=8", id="vllm-31474"),
        pytest.param(c.QWEN25_VL_72B_AWQ, "vllm", "TP=2 TP=4", BLOCK, "TP=1", id="qwen3-vl-831"),
    ],
)
def test_public_reports(config, engine, rejected, code, valid):
    assert all(code in codes(verdict(config, label, engine)) for label in rejected.split())
    assert all(verdict(config, label, engine).valid for label in valid.split())


def test_without_an_engine_valid_means_on_all_and_the_error_names_those_that_refuse():
    (error,) = verdict(c.QWEN3_30B | c.FP8, "TP=4").diagnostics
    assert error.message.endswith("(on TensorRT-LLM)")


def test_what_only_recent_releases_accept_is_a_warning():
    for found in (verdict(c.QWEN3_30B | c.FP8, "TP=4", "vllm"), verdict(c.QWEN3_30B | c.FP8, "TP=4", "sglang")):
        assert found.valid
        assert codes(found, "warning") == {"needs-recent-engine"}
    assert codes(verdict(c.QWEN3_30B | c.FP8, "TP=16", "vllm")) == {BLOCK}


def test_replication_has_a_cost_and_can_be_forbidden():
    (note,) = verdict(c.LLAMA_405B, "TP=16").diagnostics
    assert note.severity == "note"
    assert "2 times" in note.message
    assert codes(verdict(c.LLAMA_405B, "TP=16", replicate_kv_heads=False)) == {"kv-heads"}
    assert verdict(c.DEEPSEEK_V3, "TP=16", replicate_kv_heads=False).valid


def test_engine_arguments_change_the_rules():
    whole = "--moe-dense-tp-size 1 --moe-a2a-backend deepep"
    assert verdict(c.DEEPSEEK_V3, "DEP=32", "sglang", whole).valid
    assert not verdict(c.DEEPSEEK_V3, "DEP=32", "sglang", "--moe-dense-tp-size 1").valid
    assert verdict(c.DEEPSEEK_V3, "DEP=72", "sglang", f"{whole} --ep-num-redundant-experts 32").valid
    assert codes(verdict(c.DEEPSEEK_V3, "DEP=24", "vllm", "--enable-eplb")) == {"expert-count"}
    assert codes(verdict(c.DEEPSEEK_V4, "DEP=3", "vllm", "--moe-backend deep_gemm_mega_moe")) == {"expert-count"}
    assert verdict(
        c.DEEPSEEK_V4, "DEP=3", "vllm", """--enable-eplb --eplb-config '{"num_redundant_experts": 2}'"""
    ).valid


@pytest.mark.parametrize("key", ["num_attention_heads", "intermediate_size", "vocab_size", "num_hidden_layers"])
def test_an_unknown_size_is_a_warning_and_the_other_rules_still_hold(key):
    config = {name: value for name, value in c.LLAMA_8B.items() if name != key}
    found = verdict(config, "TP=2")
    assert found.valid
    assert found.capacity is None
    assert [key in each.message for each in found.diagnostics if each.code == "size-unknown"] == [True]
    assert "kv-heads" in codes(verdict(config, "TP=3"))


def test_a_range_of_counts():
    valid = [each.mapping.label for each in judge_all(shape_of(c.QWEN2_7B), range(1, 17), Needs()) if each.valid]
    assert valid == ["TP=1", "TP=2", "TP=4"]


def test_a_refusal_offers_mappings_that_work():
    def hint(config, label):
        return diagnostics_for(shape_of(config), verdict(config, label), Needs(), "")[0].hint

    assert hint(c.QWEN3_30B | c.FP8, "TP=4").endswith("TEP=4 or DEP=4 would work")
    assert hint(c.LLAMA_8B, "TP=6").endswith("TP=4 or TP=8 would work")
