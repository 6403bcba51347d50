"""TensorRT-LLM's PyTorch backend.

Dynamo's worker takes plain flags, then a YAML file over those, then overrides over both. Only overrides are sure to
count, so the mapping is written there, with every size spelled out.
"""

import json
from collections.abc import Mapping
from contextlib import suppress

from shardplan.compiler.serving.arguments import Arguments, as_number, option, switch
from shardplan.compiler.serving.engine import (
    PREFILL_TOKENS_PER_RANK,
    Engine,
    Launch,
    Rules,
    has_stale_limits,
    is_gpu_count,
)
from shardplan.schemas import serving_codes as codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.serving import DEP, TEP, TP, ParallelMapping

RULES = Rules(deepseek_dense_cut="whole_blocks", deepseek_shared_cut="whole_blocks", vocabulary="padded_to_fit")

OVERRIDES = option("--override-engine-args")
DOTTED_OVERRIDES = option("--trtllm")
ATTENTION_DP = switch("--enable-attention-dp")
PLAIN_SIZES = {
    "tensor_parallel_size": option("--tensor-parallel-size"),
    "pipeline_parallel_size": option("--pipeline-parallel-size"),
    "moe_expert_parallel_size": option("--expert-parallel-size"),
}
PLAIN_LIMITS = {"max_batch_size": option("--max-batch-size"), "max_num_tokens": option("--max-num-tokens")}


def _layout(mapping: ParallelMapping) -> dict[str, object]:
    return {
        "tensor_parallel_size": mapping.devices,
        "pipeline_parallel_size": 1,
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
    return _json_overrides(arguments).get(key, arguments.value(option(f"--trtllm.{key}")))


def _with_overrides(arguments: Arguments, settings: Mapping[str, object], dropped: tuple[str, ...]) -> Arguments:
    """Keeps to the form that the worker uses already, since it exits when given both."""
    overrides = _json_overrides(arguments)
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
    size, pipeline, expert = (
        as_number(_override(arguments, key) or arguments.value(flag) or 1) or 0 for key, flag in PLAIN_SIZES.items()
    )
    if not is_gpu_count(size) or pipeline != 1:
        return None
    attention_dp = _override(arguments, "enable_attention_dp")
    if arguments.has(ATTENTION_DP) if attention_dp is None else str(attention_dp).lower() == "true":
        return DEP(devices=size) if expert == size else None
    if expert == 1:
        return TP(devices=size)
    return TEP(devices=size) if expert == size else None


def _command(model: str, arguments: Arguments, launch: Launch) -> tuple[str, ...]:
    mapping = launch.mapping
    edited = arguments.setting(option("--tp_size", "--tensor_parallel_size"), mapping.devices)
    edited = edited.without(option("--ep_size", "--moe_expert_parallel_size"), ATTENTION_DP)
    if launch.phase == "prefill":
        for key, limit in zip(PLAIN_LIMITS, _limits(mapping), strict=True):
            edited = edited.setting(option(f"--{key}"), limit)
    if not isinstance(mapping, TP):
        edited = edited.adding(option("--ep_size"), mapping.devices)
    if isinstance(mapping, DEP):
        edited = edited.adding(switch("--enable_attention_dp"))
    return ("trtllm-serve", model, *edited.words)


ENGINE = Engine(
    name="trtllm",
    title="TensorRT-LLM",
    model_flag=option("--model-path", "--model"),
    settings_file_flag=None,
    rules=lambda arguments: RULES,
    write=_write,
    read=_read,
    command=_command,
)
