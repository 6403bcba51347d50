"""SGLang 0.5.23."""

from dataclasses import replace

from shardplan.compiler.serving.arguments import Arguments, option, switch
from shardplan.compiler.serving.engine import (
    PREFILL_TOKENS_PER_RANK,
    Engine,
    Launch,
    Rules,
    has_stale_limits,
    is_gpu_count,
)
from shardplan.compiler.serving.memory import ALL_PARTS, EXPERTS, MemoryFlags
from shardplan.schemas.serving import DEP, TEP, TP, ParallelMapping

RULES = Rules(
    mlp_cut="all",
    mlp_hint="the engine arguments --moe-dense-tp-size 1 --moe-a2a-backend deepep keep it whole under TEP and DEP",
    tensor_within_experts=frozenset({"qwen", "deepseek", "deepseek_v4"}),
    vocabulary="padded_in_recent_releases",
)

TENSOR = option("--tp-size", "--tp", "--tensor-parallel-size")
EXPERT = option("--ep-size", "--ep", "--expert-parallel-size")
# 0.5.23 prefers --attn-dp-size, which earlier releases lack. It still takes this pair, so the pair is written.
DATA = option("--dp-size", "--dp", "--data-parallel-size")
DATA_IS_ATTENTION = switch("--enable-dp-attention")
ATTENTION_DATA = option("--attn-dp-size", "--attention-data-parallel-size")
OTHER_AXES = (
    option("--pp-size", "--pp", "--pipeline-parallel-size"),
    option("--dcp-size", "--decode-context-parallel-size"),
    option("--attn-cp-size", "--attention-context-parallel-size"),
    option("--moe-dp-size", "--moe-data-parallel-size"),
)
ALL_TO_ALL = option("--moe-a2a-backend")
DENSE_TENSOR = option("--moe-dense-tp-size")
REDUNDANT_EXPERTS = option("--ep-num-redundant-experts")
NEED_EXPERT_SPLIT = (
    ALL_TO_ALL,
    REDUNDANT_EXPERTS,
    option("--deepep-mode"),
    switch("--enable-deepep-moe"),
    switch("--enable-ep-moe"),
    switch("--enable-eplb"),
    switch("--enable-two-batch-overlap"),
)
NEED_ATTENTION_DP = (switch("--enable-dp-lm-head"), switch("--enable-tp-lm-head-all-to-all"))
BATCH = option("--max-running-requests")
TOKENS = option("--chunked-prefill-size")

MEMORY = MemoryFlags(
    context=option("--context-length"),
    cache_dtype=option("--kv-cache-dtype"),
    units={"k": 10**3, "Ki": 2**10, "M": 10**6, "Mi": 2**20},
    share=option("--mem-fraction-static"),
    offloaded_gib=option("--cpu-offload-gb"),
    quantization=option("--quantization"),
    formats={
        "fp8": (8, ALL_PARTS),
        "w8a8_fp8": (8, ALL_PARTS),
        "mxfp8": (8.25, ALL_PARTS),
        "mxfp4": (4.25, EXPERTS),
        "quark_mxfp4": (4.25, ALL_PARTS),
    },
    opaque=(option("--max-total-tokens"), option("--config")),
)


def _rules(arguments: Arguments) -> Rules:
    return replace(
        RULES,
        deepseek_dense_cut="whole" if arguments.value(DENSE_TENSOR) == "1" else "all",
        deepseek_shared_cut="all" if arguments.value(ALL_TO_ALL) in (None, "none") else "whole",
        redundant_experts=arguments.number(REDUNDANT_EXPERTS, 0) or 0,
    )


def _limits(mapping: ParallelMapping) -> tuple[int, int]:
    """Totals: SGLang shares both among the attention ranks."""
    return mapping.attention_dp_size, PREFILL_TOKENS_PER_RANK * mapping.attention_dp_size


def _write_limits(arguments: Arguments, launch: Launch, previous: ParallelMapping | None) -> Arguments:
    batch, tokens = _limits(launch.mapping)
    if launch.phase == "prefill":
        return arguments.setting(BATCH, batch).setting(TOKENS, tokens)
    if has_stale_limits(launch, previous, (arguments.value(BATCH), arguments.value(TOKENS)), _limits):
        return arguments.without(BATCH, TOKENS)
    # A rank whose share of the batch rounds to nothing cannot start.
    too_small = (arguments.number(BATCH, batch) or batch) < batch
    return arguments.setting(BATCH, batch) if too_small else arguments


def _write(arguments: Arguments, launch: Launch) -> Arguments:
    mapping = launch.mapping
    edited = arguments.without(EXPERT, DATA, DATA_IS_ATTENTION, ATTENTION_DATA, *OTHER_AXES)
    edited = _write_limits(edited.setting(TENSOR, mapping.devices), launch, _read(arguments))
    edited = edited.updating(option("--nnodes"), launch.nodes)
    if edited.value(DENSE_TENSOR) != "1":  # the only other value that SGLang takes is the default
        edited = edited.without(DENSE_TENSOR)
    if mapping.expert_split == 1:
        edited = edited.without(*NEED_EXPERT_SPLIT)
    if mapping.attention_dp_size == 1:
        edited = edited.without(*NEED_ATTENTION_DP)
    if not isinstance(mapping, TP):
        edited = edited.adding(EXPERT, mapping.devices)
    if isinstance(mapping, DEP):
        edited = edited.adding(DATA, mapping.devices).adding(DATA_IS_ATTENTION)
    return edited


def _read(arguments: Arguments) -> ParallelMapping | None:
    size = arguments.number(TENSOR, 1) or 0
    if not is_gpu_count(size) or any(arguments.number(axis, 1) != 1 for axis in OTHER_AXES):
        return None
    expert, data = arguments.number(EXPERT, 1), arguments.number(DATA, 1)
    if arguments.has(ATTENTION_DATA) or arguments.has(DATA_IS_ATTENTION):
        return DEP(devices=size) if arguments.number(ATTENTION_DATA, data or 0) == expert == size else None
    if data != 1:
        return None
    if arguments.has(EXPERT) and expert == size:
        return TEP(devices=size)
    return TP(devices=size) if expert == 1 else None


ENGINE = Engine(
    name="sglang",
    title="SGLang",
    model_flag=option("--model-path", "--model"),
    settings_file_flag=option("--config"),
    limit_flags=(BATCH, TOKENS),
    memory_flags=MEMORY,
    rules=_rules,
    write=_write,
    read=_read,
    server=("python3", "-m", "sglang.launch_server", "--model-path"),
    write_for_server=_write,
)
