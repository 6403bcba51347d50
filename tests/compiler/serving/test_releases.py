"""What differs between the releases of an engine, and between its classes. scripts/test-engines asks the engines."""

from typing import get_args

import pytest

from shardplan.compiler.serving.engines.trait_table import TRAITS
from shardplan.compiler.serving.engines.traits import Trait
from shardplan.schemas.serving.versions import parse_version
from tests.serving import configs as c
from tests.serving.verdicts import H100, codes, verdict


@pytest.mark.parametrize(
    ("text", "version"),
    [
        ("0.31", (0, 31, 0)),
        ("v0.5.21", (0, 5, 21)),
        ("1.3.0rc29", (1, 3, 0)),
        ("v0.36.0-cu130", (0, 36, 0)),
        *((text, None) for text in ("", "latest", "1", "my-tag")),
    ],
)
def test_release_numbers(text, version):
    assert parse_version(text) == version


@pytest.mark.parametrize(("old", "new"), [("vllm 0.28", "vllm 0.29"), ("sglang 0.5.21", "sglang 1.0")])
def test_only_newer_releases_refine_the_blocks_of_experts(old, new):
    assert codes(verdict(c.QWEN3_30B | c.FP8, "TP=4", old)) == {"quantization-block"}
    assert verdict(c.QWEN3_30B | c.FP8, "TP=4", new).valid


def test_vllm_takes_more_of_the_gpu_in_newer_releases():
    rooms = [verdict(c.LLAMA_8B, "TP=1", f"vllm {each}", **H100).capacity.tokens for each in ("0.19", "0.31", "0.36")]
    assert rooms[0] < rooms[1] < rooms[2]


def test_a_release_past_the_newest_known_is_told():
    assert [found.code for found in verdict(c.LLAMA_8B, "TP=1", "vllm 9.0").diagnostics] == ["engine-version"]


def test_the_table_has_only_known_traits():
    assert {name for engine in TRAITS.values() for release in engine.values() for name in release} <= set(
        get_args(Trait)
    )


@pytest.mark.parametrize(
    ("config", "architecture", "label", "engine", "code"),
    [
        (c.GPT_OSS, "GptOssForCausalLM", "TP=16", "vllm", "kv-heads"),
        (c.GPT_OSS, "GptOssForCausalLM", "DEP=7", "vllm", "unsupported-mapping"),
        (c.LLAMA_8B, "Gemma3nForCausalLM", "TP=1,PP=2", "vllm", "unsupported-mapping"),
        (c.MIXTRAL, "MixtralForCausalLM", "DEP=2", "sglang", "no-dp-attention"),
    ],
)
def test_a_class_may_lack_what_others_have(config, architecture, label, engine, code):
    def found(config):
        return {each.code for each in verdict(config, label, engine).diagnostics}

    assert code in found(c.named(config, architecture)) - found(c.named(config, "UnheardOfForCausalLM"))


@pytest.mark.parametrize("flag", ["--mm-encoder-tp-mode data", "--language-model-only"])
def test_a_tower_that_is_not_sharded_need_not_divide(flag):
    assert verdict(c.QWEN3_VL, "TP=32", "vllm", flag).valid


def test_older_sglang_splits_an_unpadded_head_over_all_gpus():
    config = c.QWEN3_30B | {"num_experts": 96}
    assert codes(verdict(config, "DEP=3", "sglang 0.5.21")) == {"vocabulary"}
    assert verdict(config, "DEP=3", "sglang 0.5.21", "--enable-dp-lm-head").valid
    assert verdict(config, "DEP=3", "sglang 1.0").valid
