"""Writes a mapping into the arguments of TensorRT-LLM's PyTorch backend.

Dynamo's worker takes plain flags, then a YAML file over those, then overrides over both. Only overrides are sure to
take effect, so the mapping is written there, with every size spelled out.
"""

import json
import re
from collections.abc import Mapping

from shardplan.compiler.serving.arguments import Arguments, option, switch
from shardplan.compiler.serving.engines.trtllm import (
    ATTENTION_DP,
    BATCH,
    CONTEXT_PARALLEL_CONFIG,
    DOTTED_OVERRIDES,
    EXPERT,
    JSON_OVERRIDES,
    LIMIT_FLAGS,
    MAPPING_KEYS,
    OTHER_AXES,
    SERVER_FILE,
    SERVER_OVERRIDES,
    SIZE_FLAGS,
    TENSOR,
    TOKENS,
    as_flags,
    dotted,
    json_overrides,
    override,
)
from shardplan.schemas.serving import DEP, TEP, TP, ParallelMapping
from shardplan.serving.writer import PREFILL_TOKENS_PER_RANK, ArgumentWriter, Launch, has_stale_limits, is_gpu_count


def mapping_in(arguments: Arguments) -> ParallelMapping | None:
    """The mapping that the arguments set, or None if their layout is not TP, TEP or DEP."""
    plain = as_flags(arguments)
    size = plain.number(TENSOR, 1) or 0
    expert = plain.number(EXPERT, 1)
    if not is_gpu_count(size) or any(map(plain.has, OTHER_AXES.values())):
        return None
    if plain.has(ATTENTION_DP):
        return DEP(devices=size) if expert == size else None
    if expert == 1:
        return TP(devices=size)
    return TEP(devices=size) if expert == size else None


def _mapping_overrides(mapping: ParallelMapping) -> dict[str, object]:
    return {
        "tensor_parallel_size": mapping.devices,
        **dict.fromkeys(OTHER_AXES, 1),
        "moe_expert_parallel_size": mapping.expert_split,
        "moe_tensor_parallel_size": mapping.devices // mapping.expert_split,
        "enable_attention_dp": isinstance(mapping, DEP),
    }


def _prefill_limits(mapping: ParallelMapping) -> tuple[int, int]:
    """The batch limit, and the token limit, which applies to each rank."""
    return mapping.attention_dp_size, PREFILL_TOKENS_PER_RANK


def _limit_overrides(launch: Launch) -> dict[str, int]:
    if launch.phase == "decode":
        return {}
    return dict(zip(LIMIT_FLAGS, _prefill_limits(launch.mapping), strict=True))


def _with_overrides(arguments: Arguments, settings: Mapping[str, object], removed: list[str]) -> Arguments:
    """Sets and removes overrides in the form that the worker already uses, since it exits when given both forms."""
    overrides = json_overrides(arguments) or {}
    if arguments.has(DOTTED_OVERRIDES) and not overrides:
        arguments = arguments.without(JSON_OVERRIDES, *map(dotted, removed))
        for key, value in settings.items():
            arguments = arguments.setting(dotted(key), json.dumps(value))
        return arguments
    arguments = arguments.without(*map(dotted, (*settings, *removed)))
    merged = {key: value for key, value in {**overrides, **settings}.items() if key not in removed}
    return arguments.setting(JSON_OVERRIDES, json.dumps(merged, ensure_ascii=False))


def _write_for_dynamo(arguments: Arguments, launch: Launch) -> Arguments:
    edited = arguments.without(*SIZE_FLAGS.values(), ATTENTION_DP, switch("--no-enable-attention-dp"))
    edited = edited.updating(option("--gpus-per-node"), launch.gpus_per_pod)
    removed = [CONTEXT_PARALLEL_CONFIG]
    current_limits = tuple(override(arguments, key) for key in LIMIT_FLAGS)
    if launch.phase == "prefill":
        edited = edited.without(BATCH, TOKENS)
    elif has_stale_limits(launch, mapping_in(arguments), current_limits, _prefill_limits):
        removed.extend(LIMIT_FLAGS)
    return _with_overrides(edited, _mapping_overrides(launch.mapping) | _limit_overrides(launch), removed)


def _write_for_server(arguments: Arguments, launch: Launch) -> Arguments:
    mapping = launch.mapping
    limits = _limit_overrides(launch)
    replaced = {*MAPPING_KEYS, *limits}
    edited = arguments.without_values(SERVER_OVERRIDES, lambda assignment: re.split("[.=]", assignment)[0] in replaced)
    edited = edited.without(EXPERT, ATTENTION_DP, *OTHER_AXES.values()).setting(TENSOR, mapping.devices)
    for key, limit in limits.items():
        edited = edited.setting(LIMIT_FLAGS[key], limit)
    if not isinstance(mapping, TP):
        edited = edited.adding(EXPERT, mapping.devices)
    return edited.adding(ATTENTION_DP) if isinstance(mapping, DEP) else edited


WRITER = ArgumentWriter(
    model_flag=option("--model-path", "--model"),
    settings_file_flag=SERVER_FILE,
    limit_flags=(BATCH, TOKENS),
    write_for_dynamo=_write_for_dynamo,
    server_command=("trtllm-serve",),
    write_for_server=_write_for_server,
)
