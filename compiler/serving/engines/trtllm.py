"""TensorRT-LLM's PyTorch backend.

Dynamo's worker takes plain flags, then a YAML file over those, then overrides over both. Only overrides are sure to
count, so the mapping is written there, with every size spelled out. `trtllm-serve` has `--set` for overrides.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress

from shardplan.compiler.serving.arguments import Arguments, option, switch
from shardplan.compiler.serving.engine import (
    PREFILL_TOKENS_PER_RANK,
    Engine,
    Launch,
    Rules,
    has_stale_limits,
    is_gpu_count,
)
from shardplan.compiler.serving.memory import MemoryFlags
from shardplan.schemas.codes import serving as codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.serving import DEP, TEP, TP, ParallelMapping

RULES = Rules(deepseek_dense_cut="whole_blocks", deepseek_shared_cut="whole_blocks", vocabulary="padded_to_fit")

OVERRIDES = option("--override-engine-args")
DOTTED_OVERRIDES = option("--trtllm")
SERVER_OVERRIDES = option("--set")
SERVER_FILE = option("--config", "--extra_llm_api_options")
ATTENTION_DP = switch("--enable_attention_dp")
TENSOR = option("--tp_size", "--tensor_parallel_size")
EXPERT = option("--ep_size", "--moe_expert_parallel_size", "--expert-parallel-size")
# By the engine's own names for them, which overrides use.
OTHER_AXES = {
    "pipeline_parallel_size": option("--pipeline_parallel_size", "--pp_size"),
    "context_parallel_size": option("--context_parallel_size", "--cp_size"),
}
PLAIN_SIZES = {"tensor_parallel_size": TENSOR, "moe_expert_parallel_size": EXPERT, **OTHER_AXES}
NEEDS_CONTEXT_SPLIT = "cp_config"
BATCH, TOKENS = option("--max_batch_size"), option("--max_num_tokens")
PLAIN_LIMITS = {"max_batch_size": BATCH, "max_num_tokens": TOKENS}

FREE_SHARE = option("--free_gpu_memory_fraction", "--kv_cache_free_gpu_memory_fraction")
MEMORY = MemoryFlags(
    context=option("--max_seq_len"),
    cache_dtype=option("--kv_cache_dtype"),
    free_share=FREE_SHARE,
    opaque=(option("--extra-engine-args"), SERVER_FILE),
)
PLAIN_MEMORY = {
    "max_seq_len": MEMORY.context,
    "kv_cache_config.dtype": MEMORY.cache_dtype,
    "kv_cache_config.free_gpu_memory_fraction": FREE_SHARE,
}


def _layout(mapping: ParallelMapping) -> dict[str, object]:
    return {
        "tensor_parallel_size": mapping.devices,
        **dict.fromkeys(OTHER_AXES, 1),
        "moe_expert_parallel_size": mapping.expert_split,
        "moe_tensor_parallel_size": mapping.devices // mapping.expert_split,
        "enable_attention_dp": isinstance(mapping, DEP),
    }


def _limits(mapping: ParallelMapping) -> tuple[int, int]:
    """The token limit is per rank."""
    return mapping.attention_dp_size, PREFILL_TOKENS_PER_RANK


def _json_overrides(arguments: Arguments) -> dict[str, object]:
    with suppress(ValueError, RecursionError):
        if isinstance(overrides := json.loads(arguments.value(OVERRIDES) or "{}"), dict):
            return overrides
    message = "the value of --override-engine-args is not a JSON object"
    raise ShardplanError(codes.CANNOT_EDIT.at("", message, "write the JSON out in full, without variables"))


def _override(arguments: Arguments, key: str) -> object:
    """Dots in `key` lead into nested settings."""
    found: object = _json_overrides(arguments)
    for name in key.split("."):
        found = found.get(name) if isinstance(found, dict) else None
    if found is not None:
        return found
    assigned = dict(each.partition("=")[::2] for each in arguments.values(SERVER_OVERRIDES))
    return assigned.get(key, arguments.value(option(f"--trtllm.{key}")))


def _as_flags(arguments: Arguments) -> Arguments:
    plain = arguments.without(OVERRIDES, DOTTED_OVERRIDES, SERVER_OVERRIDES)
    for key, flag in (PLAIN_SIZES | PLAIN_LIMITS | PLAIN_MEMORY).items():
        if (value := _override(arguments, key)) is not None:
            plain = plain.setting(flag, value)
    if (attention_dp := _override(arguments, "enable_attention_dp")) is not None:
        plain = plain.without(ATTENTION_DP)
        plain = plain.adding(ATTENTION_DP) if str(attention_dp).lower() == "true" else plain
    return plain.without(*(axis for axis in OTHER_AXES.values() if plain.value(axis) == "1"))


def _with_overrides(arguments: Arguments, settings: Mapping[str, object], dropped: tuple[str, ...]) -> Arguments:
    """Keeps to the form that the worker uses already, since it exits when given both."""
    overrides, dropped = _json_overrides(arguments), (*dropped, NEEDS_CONTEXT_SPLIT)
    if arguments.has(DOTTED_OVERRIDES) and not overrides:
        arguments = arguments.without(OVERRIDES, *(option(f"--trtllm.{key}") for key in dropped))
        for key, value in settings.items():
            arguments = arguments.setting(option(f"--trtllm.{key}"), json.dumps(value))
        return arguments
    arguments = arguments.without(*(option(f"--trtllm.{key}") for key in (*settings, *dropped)))
    if arguments.has(DOTTED_OVERRIDES):
        message = "the worker has both --override-engine-args and --trtllm.* flags, and exits when given both"
        raise ShardplanError(codes.CANNOT_EDIT.at("", message, "move the --trtllm.* settings into the JSON"))
    merged = {key: value for key, value in {**overrides, **settings}.items() if key not in dropped}
    return arguments.setting(OVERRIDES, json.dumps(merged, ensure_ascii=False))


def _write(arguments: Arguments, launch: Launch) -> Arguments:
    edited = arguments.without(*PLAIN_SIZES.values(), ATTENTION_DP, switch("--no-enable-attention-dp"))
    edited = edited.updating(option("--gpus-per-node"), launch.gpus_per_pod)
    if launch.phase == "prefill":
        limits = dict(zip(PLAIN_LIMITS, _limits(launch.mapping), strict=True))
        return _with_overrides(edited.without(*PLAIN_LIMITS.values()), _layout(launch.mapping) | limits, ())
    found = tuple(_override(arguments, key) for key in PLAIN_LIMITS)
    stale = has_stale_limits(launch, _read(arguments), found, _limits)
    return _with_overrides(edited, _layout(launch.mapping), tuple(PLAIN_LIMITS) if stale else ())


def _read(arguments: Arguments) -> ParallelMapping | None:
    plain = _as_flags(arguments)
    size, expert = plain.number(TENSOR, 1) or 0, plain.number(EXPERT, 1)
    if not is_gpu_count(size) or any(map(plain.has, OTHER_AXES.values())):
        return None
    if plain.has(ATTENTION_DP):
        return DEP(devices=size) if expert == size else None
    if expert == 1:
        return TP(devices=size)
    return TEP(devices=size) if expert == size else None


def _write_for_server(arguments: Arguments, launch: Launch) -> Arguments:
    mapping = launch.mapping
    limits = dict(zip(PLAIN_LIMITS, _limits(mapping), strict=True)) if launch.phase == "prefill" else {}
    settled = {*_layout(mapping), *limits, NEEDS_CONTEXT_SPLIT}
    edited = arguments.without_values(SERVER_OVERRIDES, lambda each: re.split("[.=]", each)[0] in settled)
    edited = edited.without(EXPERT, ATTENTION_DP, *OTHER_AXES.values()).setting(TENSOR, mapping.devices)
    for key, limit in limits.items():
        edited = edited.setting(PLAIN_LIMITS[key], limit)
    if not isinstance(mapping, TP):
        edited = edited.adding(EXPERT, mapping.devices)
    return edited.adding(ATTENTION_DP) if isinstance(mapping, DEP) else edited


ENGINE = Engine(
    name="trtllm",
    title="TensorRT-LLM",
    model_flag=option("--model-path", "--model"),
    settings_file_flag=SERVER_FILE,
    limit_flags=(BATCH, TOKENS),
    memory_flags=MEMORY,
    rules=lambda arguments: RULES,
    write=_write,
    read=_read,
    server=("trtllm-serve",),
    write_for_server=_write_for_server,
    as_flags=_as_flags,
)
