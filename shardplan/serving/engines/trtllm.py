"""Writes a mapping into the arguments of TensorRT-LLM's PyTorch backend.

Dynamo's worker takes plain flags, then a YAML file over those, then overrides over both. Only overrides are sure to
take effect, so the mapping is written there, with every size spelled out.
"""

import json
import re
from collections.abc import Mapping
from functools import partial
from operator import methodcaller

from shardplan.compiler.serving.arguments import Arguments, as_amount, option, switch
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
    WORKER_FILE,
    as_flags,
    dotted,
    json_overrides,
    override,
)
from shardplan.schemas.codes import serving as codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.serving import DEP, TP, ParallelMapping, mapping_of
from shardplan.serving.writer import (
    PREFILL_TOKENS_PER_RANK,
    ArgumentWriter,
    Launch,
    NamedAdapter,
    has_stale_limits,
    same_layout,
)

_PIPELINE = OTHER_AXES["pipeline_parallel_size"]
_LORA = "lora_config"


def mapping_in(arguments: Arguments) -> ParallelMapping | None:
    """The mapping that the arguments set, or None if their layout has no label."""
    plain = as_flags(arguments)
    size, expert, stages = (plain.number(flag, 1) or 0 for flag in (TENSOR, EXPERT, _PIPELINE))
    if plain.has(OTHER_AXES["context_parallel_size"]) or expert not in (1, size):
        return None
    if not plain.has(ATTENTION_DP):
        return mapping_of(size, 1, stages, expert > 1)
    found = mapping_of(1, size, stages, spreads_experts=True) if expert == size else None
    return found and DEP(devices=found.devices, stages=stages)


def _has_mapping(arguments: Arguments, launch: Launch) -> bool:
    """A settings file could change any size that no override sets, unless the worker has only one GPU."""
    sizes = ["tensor_parallel_size"]
    if launch.shape.experts:
        sizes += ["moe_expert_parallel_size", "enable_attention_dp"]
    is_certain = launch.mapping.devices == 1 or not arguments.has(WORKER_FILE)
    is_certain |= all(override(arguments, key) is not None for key in sizes)
    return is_certain and same_layout(mapping_in(arguments), launch.mapping)


def _with_settings(arguments: Arguments, settings: Mapping[str, object]) -> Arguments:
    as_json = partial(json.dumps, default=str, skipkeys=True)
    plain = arguments.without(JSON_OVERRIDES, DOTTED_OVERRIDES)
    overrides = (word for word, kept in zip(arguments.slots, plain.slots, strict=True) if kept is None)
    combined = Arguments((*as_flags(plain.adding(JSON_OVERRIDES, as_json(settings))).slots, *overrides))
    return combined.adding(SERVER_OVERRIDES, f"{_LORA}={as_json(settings[_LORA])}") if _LORA in settings else combined


def _mapping_overrides(mapping: ParallelMapping) -> dict[str, object]:
    return {
        "tensor_parallel_size": mapping.stage_devices,
        "pipeline_parallel_size": mapping.stages,
        "context_parallel_size": 1,
        "moe_expert_parallel_size": mapping.expert_split,
        "moe_tensor_parallel_size": mapping.stage_devices // mapping.expert_split,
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
    edited = edited.without(EXPERT, ATTENTION_DP, *OTHER_AXES.values()).setting(TENSOR, mapping.stage_devices)
    for key, limit in limits.items():
        edited = edited.setting(LIMIT_FLAGS[key], limit)
    if not isinstance(mapping, TP):
        edited = edited.adding(EXPERT, mapping.stage_devices)
    if mapping.stages > 1:
        edited = edited.adding(_PIPELINE, mapping.stages)
    return edited.adding(ATTENTION_DP) if isinstance(mapping, DEP) else edited


def _lora_settings(arguments: Arguments, adapter: NamedAdapter) -> dict[str, object]:
    folders = override(arguments, f"{_LORA}.lora_dir")
    if folders and folders not in ([adapter.path], json.dumps([adapter.path])):
        message = f"TensorRT-LLM takes one adapter's folder, and {_LORA}.lora_dir is already {folders}"
        raise ShardplanError(codes.CANNOT_EDIT.at("", message, "remove that setting to replace the adapter"))
    given_rank = as_amount(str(override(arguments, f"{_LORA}.max_lora_rank")), {}) or 0
    return {"lora_dir": [adapter.path], "max_lora_rank": max(given_rank, adapter.settings.rank)}


def _name_adapter(arguments: Arguments, launch: Launch, adapter: NamedAdapter) -> Arguments:
    for key, value in _lora_settings(arguments, adapter).items():
        start = f"{_LORA}.{key}="
        arguments = arguments.without_values(SERVER_OVERRIDES, methodcaller("startswith", start))
        arguments = arguments.adding(SERVER_OVERRIDES, start + json.dumps(value))
    return arguments


def _name_adapter_for_dynamo(arguments: Arguments, launch: Launch, adapter: NamedAdapter) -> Arguments:
    if arguments.has(DOTTED_OVERRIDES):
        message = "an adapter's folder is a list, which --trtllm.* flags cannot hold"
        raise ShardplanError(codes.CANNOT_EDIT.at("", message, "move those settings into --override-engine-args"))
    others = override(arguments, _LORA)
    return _with_overrides(
        arguments, {_LORA: (others if isinstance(others, dict) else {}) | _lora_settings(arguments, adapter)}, []
    )


WRITER = ArgumentWriter(
    model_flag=option("--model-path", "--model"),
    settings_file_flag=SERVER_FILE,
    worker_file_flag=WORKER_FILE,
    with_settings=_with_settings,
    limit_flags=(BATCH, TOKENS),
    has_mapping=_has_mapping,
    write_for_dynamo=_write_for_dynamo,
    server_command=("trtllm-serve",),
    write_for_server=_write_for_server,
    name_adapter=_name_adapter,
    name_adapter_for_dynamo=_name_adapter_for_dynamo,
)
