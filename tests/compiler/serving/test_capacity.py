import pytest

from shardplan.compiler.serving.kv_cache import kv_cache_of
from shardplan.compiler.serving.matrices import local_matrices
from shardplan.compiler.serving.needs import Needs
from shardplan.compiler.serving.shard_counts import ShardCounts
from shardplan.compiler.serving.stages import whole_model
from shardplan.compiler.serving.verdicts import judge, smallest
from shardplan.schemas.base import GIB
from shardplan.schemas.serving import parse_mapping
from shardplan.serving.shapes import shape_of
from tests.serving import configs as c


def on_80_gib(config, label, **needs):
    return judge(shape_of(config), parse_mapping(label), Needs(memory_bytes=80 * GIB, **needs))


@pytest.mark.parametrize(
    ("config", "tensor_size", "dtype", "per_token", "per_request"),
    [
        (c.LLAMA_8B, 1, "bf16", 131_072, 0),
        (c.LLAMA_8B, 1, "fp8", 65_536, 0),
        (c.LLAMA_70B, 1, "bf16", 327_680, 0),
        (c.LLAMA_70B, 8, "bf16", 40_960, 0),
        (c.LLAMA_70B, 16, "bf16", 40_960, 0),
        (c.QWEN3_235B, 1, "bf16", 192_512, 0),
        (c.QWEN3_235B, 4, "bf16", 48_128, 0),
        (c.QWEN3_235B, 8, "bf16", 48_128, 0),
        (c.DEEPSEEK_V3, 1, "bf16", 70_272, 0),
        (c.DEEPSEEK_V3, 16, "bf16", 70_272, 0),
        (c.DEEPSEEK_V32, 1, "bf16", 78_324, 0),
        (c.DEEPSEEK_V32, 1, "fp8", 48_068, 0),
        (c.GPT_OSS, 1, "bf16", 36_864, 4_718_592),
        (c.NEMOTRON_NANO, 1, "bf16", 6_144, 2 * 12_482_560),
        (c.LLAMA4_SCOUT_CHUNKED, 1, "bf16", 12 * 4096, 36 * 4096 * 8192),
        (c.MIMO, 1, "bf16", 9 * 4 * 320 * 2, 39 * 8 * 320 * 2 * 128),
        (c.QWEN35, 2, "bf16", 10_240, 2 * 30 * (3 * (2 * 16 * 128 + 32 * 128) // 2 + 16 * 128 * 128)),
    ],
)
def test_cache_sizes(config, tensor_size, dtype, per_token, per_request):
    cache = kv_cache_of(shape_of(config), tensor_size, dtype)
    assert (cache.per_token, cache.per_request(None)) == (per_token, per_request)


@pytest.mark.parametrize(
    ("config", "built_by_transformers"),
    [
        (c.LLAMA_70B, 70_553_706_496),
        (c.QWEN3_235B, 235_093_634_560),
        (c.DEEPSEEK_V3, 671_026_404_352),
        (c.GLM5, 743_911_199_232),
        (c.MINIMAX, 228_689_748_992),
        (c.GPT_OSS, 116_829_156_672),
        (c.NEMOTRON_NANO, 31_577_937_344),
    ],
)
def test_parameters_leave_out_only_norms_and_biases(config, built_by_transformers):
    shape = shape_of(config)
    counted = sum(each.parameters for each in local_matrices(shape, ShardCounts(1, 1, 1, 1, 1), whole_model(shape)))
    assert counted == pytest.approx(built_by_transformers, rel=1e-3)


def test_weights_follow_the_sharding_and_the_format():
    def weights(config, label):
        return on_80_gib(config, label).capacity.weight_bytes

    assert weights(c.LLAMA_70B, "TP=8") == weights(c.LLAMA_70B, "TP=1") / 8
    assert weights(c.LLAMA_70B | c.FP8, "TP=1") == 70_552_387_584 + 2 * 128256 * 8192  # embeddings stay 16-bit
    assert weights(c.DEEPSEEK_V3, "DEP=16") > weights(c.DEEPSEEK_V3, "TEP=16")


def test_a_mapping_that_cannot_hold_the_weights_is_rejected():
    assert [found.code for found in on_80_gib(c.LLAMA_70B, "TP=1").diagnostics] == ["weights-do-not-fit"]
    assert on_80_gib(c.LLAMA_70B, "TP=2").valid


def test_tokens_fill_what_the_weights_leave_on_every_attention_rank():
    for label, ranks in (("TEP=16", 1), ("DEP=16", 16)):
        capacity = on_80_gib(c.DEEPSEEK_V3, label).capacity
        assert capacity.tokens == ranks * ((72 * GIB - capacity.weight_bytes) // 70_272)


def test_the_smallest_count_is_the_first_that_serves_the_load():
    load = {"context": 32768, "concurrency": 32}
    fewest = smallest(shape_of(c.LLAMA_70B), Needs(memory_bytes=80 * GIB, **load))
    assert [each.mapping.label for each in fewest] == ["TP=8"]
    assert [found.code for found in on_80_gib(c.LLAMA_70B, "TP=4", **load).diagnostics] == ["cache-does-not-fit"]
    assert smallest(shape_of(c.LLAMA_70B), Needs(memory_bytes=80 * GIB, context=32768, concurrency=10**6)) == ()
