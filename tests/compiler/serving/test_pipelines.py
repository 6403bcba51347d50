import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardplan.compiler.serving.engines import ENGINES
from shardplan.compiler.serving.needs import Needs
from shardplan.compiler.serving.stages import depth_of, stages_of, whole_model
from shardplan.compiler.serving.verdicts import smallest
from shardplan.serving.shapes import shape_of
from tests.serving import configs as c
from tests.serving.verdicts import H100, verdict

MODELS = [c.LLAMA_8B, c.GPT_OSS, c.DEEPSEEK_V32, c.DEEPSEEK_V4, c.QWEN35, c.NEMOTRON_NANO, c.MIMO]


@given(st.sampled_from(MODELS).map(shape_of), st.integers(1, 32), st.booleans())
def test_each_layer_is_in_one_stage(shape, count, spares_last):
    stages, whole = stages_of(shape, min(count, depth_of(shape)), spares_last), whole_model(shape)
    for kind in ("full", "window", "indexed", "recurrent", "dense", "experts"):
        assert sum(getattr(stage, kind) for stage in stages) == getattr(whole, kind)
    assert sum((stage.tokens_per_entry for stage in stages), ()) == whole.tokens_per_entry
    assert [sum(stage.is_first for stage in stages), sum(stage.is_last for stage in stages)] == [1, 1]


@pytest.mark.parametrize(("spares_last", "layers"), [(True, [11, 11, 10]), (False, [10, 11, 11])])
def test_where_the_layers_that_do_not_divide_go(spares_last, layers):
    assert [stage.full for stage in stages_of(shape_of(c.LLAMA_8B), 3, spares_last)] == layers


def test_a_stage_has_its_share_of_the_weights_and_of_each_tokens_cache():
    whole, half = (verdict(c.LLAMA_70B, label, "vllm").capacity for label in ("TP=8", "TP=8,PP=2"))
    assert (half.weight_bytes, half.cache_bytes_per_token) == (whole.weight_bytes / 2, whole.cache_bytes_per_token / 2)


def test_data_parallel_groups_each_have_a_cache():
    one, two = (verdict(c.LLAMA_70B, label, "vllm", **H100).capacity for label in ("TP=4", "TP=4,DP=2"))
    assert (two.weight_bytes, two.tokens) == (one.weight_bytes, 2 * one.tokens)


def test_a_pipeline_can_be_the_smallest_mapping():
    def labels(**more):
        needs = Needs(memory_bytes=40 * 2**30, **more)
        return [each.mapping.label for each in smallest(shape_of(c.LLAMA_405B), needs)]

    assert (labels(), labels(gpus_per_node=8)) == (["TP=32"], ["TP=8,PP=3"])


def test_a_class_may_build_the_embedding_and_the_head_in_every_stage():
    plain, repeated = (
        verdict(c.named(c.MIXTRAL, name), "TP=1,PP=2", "vllm").capacity.weight_bytes
        for name in ("UnheardOfForCausalLM", "MixtralForCausalLM")
    )
    assert repeated - plain == 2 * 32000 * 4096


@pytest.mark.parametrize(
    ("engine", "arguments"),
    [("sglang", "--speculative-algorithm EAGLE"), ("vllm", "--enable-eplb --enable-elastic-ep")],
)
def test_flags_that_rule_out_a_pipeline(engine, arguments):
    assert [verdict(c.QWEN3_30B, label, engine, arguments).valid for label in ("TEP=4", "TEP=4,PP=2")] == [True, False]


def test_sglang_keeps_the_copies_of_a_dense_model_in_one_node():
    assert [verdict(c.LLAMA_8B, "TP=4,DP=2", "sglang", gpus_per_node=size).valid for size in (8, 4)] == [True, False]


def test_the_smallest_mapping_shares_its_nodes_evenly():
    def labels(**more):
        needs = Needs(ENGINES["vllm"], memory_bytes=80 * 2**30, **more)
        return [each.mapping.label for each in smallest(shape_of(c.DEEPSEEK_V3), needs)]

    assert (labels(), labels(gpus_per_node=8)) == (["DEP=11"], ["DEP=12"])
