import shlex

import pytest

from shardplan.compiler.serving.arguments import Arguments
from shardplan.compiler.serving.engines import ENGINES
from shardplan.compiler.serving.needs import Needs
from shardplan.compiler.serving.verdicts import judge
from shardplan.schemas.base import GIB
from shardplan.schemas.serving import parse_mapping
from shardplan.serving.shapes import shape_of
from tests.serving import configs as c

TOKEN_BYTES = 131_072  # of LLAMA_8B


def verdict(engine, arguments, config=c.LLAMA_8B, gib=24, label="TP=1"):
    needs = Needs(ENGINES.get(engine), Arguments(tuple(shlex.split(arguments))), memory_bytes=gib * GIB)
    return judge(shape_of(config), parse_mapping(label), needs)


def codes(*arguments, **more):
    return [found.code for found in verdict(*arguments, **more).diagnostics]


@pytest.mark.parametrize(
    ("engine", "arguments", "expected"),
    [
        ("vllm", "--max-model-len 131072", ["cache-does-not-fit"]),
        ("vllm", "--max_model_len=64K", ["cache-does-not-fit"]),
        ("vllm", "--max-model-len 64K --kv-cache-dtype fp8_e4m3", []),
        ("vllm", "--max-model-len 32k", []),
        ("vllm", "--max-model-len 32k --gpu-memory-utilization 0.7", ["cache-does-not-fit"]),
        ("vllm", "--max-model-len 32k --kv-cache-memory-bytes 1G", ["cache-does-not-fit"]),
        ("vllm", "--max-model-len 32k --kv-cache-memory-bytes 20G", ["cache-does-not-fit"]),
        ("vllm", "--gpu-memory-utilization 0.5", ["weights-do-not-fit"]),
        ("vllm", "--max-model-len auto", []),
        ("vllm", "--max-model-len -1", []),
        ("vllm", "--max-model-len $LENGTH", ["unread-settings"]),
        ("vllm", "--max-model-len 64K --kv-cache-dtype nvfp4", ["longest-request", "unread-settings"]),
        ("vllm", "--max-model-len 8k --gpu-memory-utilization 90", ["unread-settings"]),
        ("sglang", "--context-length 128Ki", ["longest-request"]),
        ("sglang", "--context-length 32k", []),
        ("trtllm", "--max_seq_len 32768", []),
        ("trtllm", "--max-seq-len 32768 --trtllm.max_seq_len 131072", ["longest-request"]),
        ("trtllm", "--set max_seq_len=32768 --extra-engine-args a.yaml", ["unread-settings"]),
        *((engine, "", ["longest-request"]) for engine in (None, *ENGINES)),
    ],
)
def test_one_request_of_the_engines_length_must_fit(engine, arguments, expected):
    assert codes(engine, arguments) == expected


def test_the_longest_request_is_exact_and_must_fit_on_one_rank():
    tokens = verdict("vllm", "").capacity.tokens
    assert [verdict("vllm", f"--max-model-len {length}").valid for length in (tokens, tokens + 1)] == [True, False]
    spread = verdict("vllm", "--max-model-len 131072", c.QWEN3_30B, label="DEP=4")
    assert spread.capacity.tokens > 131072
    assert not spread.valid


@pytest.mark.parametrize(
    ("engine", "arguments"),
    [
        ("vllm", "--kv-cache-dtype fp8"),
        ("sglang", "--kv-cache-dtype=fp8_e5m2"),
        ("trtllm", "--kv_cache_dtype fp8"),
        ("trtllm", "--trtllm.kv_cache_config.dtype fp8"),
        ("trtllm", """--override-engine-args '{"kv_cache_config": {"dtype": "fp8"}}'"""),
    ],
)
def test_an_fp8_cache_is_half_the_size(engine, arguments):
    assert verdict(engine, arguments).capacity.cache_bytes_per_token == TOKEN_BYTES // 2


def test_memory_fractions():
    weights = verdict(None, "").capacity.weight_bytes
    of_the_gpu, of_the_rest = (18 * GIB - weights) // TOKEN_BYTES, (24 * GIB - weights) // 2 // TOKEN_BYTES
    assert verdict("vllm", "--gpu-memory-utilization .75").capacity.tokens == of_the_gpu
    assert verdict("sglang", "--mem-fraction-static 0.75").capacity.tokens == of_the_gpu
    assert verdict("trtllm", "--free-gpu-memory-fraction 0.5").capacity.tokens == of_the_rest
    assert verdict("vllm", "--cpu-offload-gb 4").capacity.weight_bytes == weights - 4 * GIB


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_quantising_on_load_weighs_as_a_quantised_checkpoint(engine):
    on_load = verdict(engine, "--quantization fp8", c.LLAMA_70B, 80)
    assert on_load.valid
    assert on_load.capacity == verdict(engine, "", c.LLAMA_70B | c.FP8, 80).capacity
    assert codes(engine, "--quantization other", c.LLAMA_70B, 80) == ["weights-do-not-fit", "unread-settings"]


def test_the_flag_leaves_a_quantised_checkpoint_as_it_is():
    assert verdict("vllm", "-q awq_marlin", c.LLAMA_8B | c.AWQ) == verdict("vllm", "", c.LLAMA_8B | c.AWQ)


@pytest.mark.parametrize(
    "cache", [{"kv_cache_quant_algo": "FP8"}, {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}]
)
def test_a_checkpoint_may_ask_for_an_fp8_cache(cache):
    config = c.LLAMA_8B | {"quantization_config": {"quant_algo": "FP8"} | cache}
    assert verdict("vllm", "", config).capacity.cache_bytes_per_token == TOKEN_BYTES // 2
    assert verdict("vllm", "--kv-cache-dtype bfloat16", config).capacity.cache_bytes_per_token == TOKEN_BYTES


def test_memory_that_cannot_be_estimated_is_never_valid_on_a_device():
    found = verdict("vllm", "", c.LLAMA_8B | {"quantization_config": {"quant_method": "novel"}})
    assert (found.valid, found.diagnostics[0].code) == (False, "memory-unknown")


def test_a_checkpoint_that_names_the_format_of_each_layer():
    listed = {f"model.layers.{index}.mlp.down_proj": {"quant_algo": "NVFP4", "group_size": 16} for index in range(32)}
    config = c.LLAMA_8B | {"quantization_config": {"quant_algo": "MIXED_PRECISION", "quantized_layers": listed}}
    saved = verdict("vllm", "").capacity.weight_bytes - verdict("vllm", "", config).capacity.weight_bytes
    assert saved == 32 * 3 * 4096 * 14336 * (16 - 4.5) / 8


@pytest.mark.parametrize(("engine", "slots"), [("vllm", "--max-loras"), ("sglang", "--max-loras-per-batch")])
def test_slots_for_adapters_take_room_from_the_cache(engine, slots):
    plain, adapted = (verdict(engine, each).capacity for each in ("", f"--enable-lora {slots} 4 --max-lora-rank 16"))
    assert adapted.adapter_bytes == 4 * 2 * 41_943_040  # peft's count for every linear layer at rank 16
    assert plain.tokens - adapted.tokens == adapted.adapter_bytes // TOKEN_BYTES
    assert codes(engine, f"--enable-lora {slots} 64 --max-lora-rank 256") == ["weights-do-not-fit"]
