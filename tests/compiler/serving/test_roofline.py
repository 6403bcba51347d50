"""The rates against arithmetic on cases that one limit decides."""

import pytest

from tests.serving import configs as c
from tests.serving.verdicts import H100, verdict

GPU = H100["hardware"]
EMBEDDING = 128256 * 4096
BLOCKS = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)


def capacity(config, label, **load):
    return verdict(config, label, "vllm", **H100, **load).capacity


def test_one_request_decodes_at_the_rate_of_reading_the_weights_and_its_cache():
    read = 2 * (BLOCKS + EMBEDDING) + 1000 * 131_072
    assert capacity(c.LLAMA_8B, "TP=1", context=1000).decode_rate == int(GPU.memory_bandwidth / read)


def test_prefill_runs_at_the_rate_of_the_matmuls():
    flops = 2 * BLOCKS + 32 * 4 * 4096 * 8192 / 2
    assert capacity(c.LLAMA_8B, "TP=1", context=8192).prefill_rate == pytest.approx(GPU.bf16_flops / flops, rel=1e-3)


def test_a_token_reads_only_its_experts():
    config = c.QWEN3_30B | {"num_experts_per_tok": 8}
    found = capacity(config, "TP=1", context=16)
    assert found.decode_rate == pytest.approx(GPU.memory_bandwidth / (2 * 3.04e9), rel=0.02)


def test_a_pipeline_speeds_up_prompts_and_not_a_single_request():
    one, two = (capacity(c.LLAMA_8B, label, context=4096) for label in ("TP=1", "TP=1,PP=2"))
    assert two.prefill_rate == pytest.approx(2 * one.prefill_rate, rel=0.01)
    assert two.decode_rate == pytest.approx(one.decode_rate, rel=0.01)


def test_summing_over_the_network_is_slower_than_a_pipeline_across_it():
    tensor, pipeline = (capacity(c.LLAMA_8B, label, gpus_per_node=2).prefill_rate for label in ("TP=8", "TP=2,PP=4"))
    assert tensor < pipeline


def test_no_rate_without_a_known_gpu_or_for_what_does_not_fit():
    assert verdict(c.LLAMA_8B, "TP=1", memory_bytes=80 * 2**30).capacity.decode_rate is None
    assert capacity(c.LLAMA_70B, "TP=1").decode_rate is None
