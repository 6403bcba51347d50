"""vLLM 0.36."""

import re
from dataclasses import replace

from shardplan.compiler.serving.arguments import Arguments, as_amount, option, switch
from shardplan.compiler.serving.engine import (
    PREFILL_TOKENS_PER_RANK,
    Engine,
    Launch,
    Rules,
    has_stale_limits,
    is_gpu_count,
)
from shardplan.compiler.serving.memory import ALL_PARTS, EXPERTS, LINEAR_PARTS, MemoryFlags
from shardplan.schemas.serving import DEP, TEP, TP, ParallelMapping

RULES = Rules(
    uneven_experts=frozenset({"mixtral", "qwen", "deepseek"}),
    tensor_within_experts=frozenset({"qwen"}),
    finest_expert_block=32,
)

TENSOR = option("--tensor-parallel-size", "-tp")
DATA = option("--data-parallel-size", "-dp", "--dp")
EXPERT = switch("--enable-expert-parallel", "-ep")
OTHER_AXES = (
    option("--pipeline-parallel-size", "-pp", "--pp"),
    option("--prefill-context-parallel-size", "-pcp"),
    option("--decode-context-parallel-size", "-dcp"),
)
# Dynamo's worker does not expand `--tp`, so that spelling is replaced and not kept.
LEFTOVERS = (option("--tp"), switch("--no-enable-expert-parallel"), option("--data-parallel-size-local", "-dpl"))
HYBRID_BALANCING = switch("--data-parallel-hybrid-lb", "-dph")
EXPERT_BALANCING = switch("--enable-eplb")
NEED_EXPERT_SPLIT = (
    EXPERT_BALANCING,
    option("--eplb-config"),
    option("--num-redundant-experts"),
    switch("--enable-elastic-ep"),
)
NEED_ATTENTION_DP = (
    switch("--data-parallel-external-lb", "-dpe"),
    option("--data-parallel-rank", "-dpn"),
    option("--data-parallel-start-rank", "-dpr"),
)
BATCH = option("--max-num-seqs")
TOKENS = option("--max-num-batched-tokens")

MEMORY = MemoryFlags(
    context=option("--max-model-len"),
    cache_dtype=option("--kv-cache-dtype"),
    needs_room_for_context=True,
    fitted_contexts=("auto", "-1"),
    units={"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20, "g": 10**9, "G": 2**30},
    share=option("--gpu-memory-utilization", "--device-memory-utilization"),
    cache_bytes=option("--kv-cache-memory-bytes", "--kv-cache-memory"),
    offloaded_gib=option("--cpu-offload-gb"),
    quantization=option("--quantization", "-q"),
    formats={
        **dict.fromkeys(("fp8", "fp8_per_tensor", "fp8_per_channel", "fp8_per_block"), (8, ALL_PARTS)),
        **dict.fromkeys(("experts_int8", "int8_per_channel_weight_only"), (8, EXPERTS)),
        "mxfp8": (8.25, ALL_PARTS),
        "mxfp4": (4.25, ALL_PARTS),
        "mxfp4_hadamard32": (4.25, LINEAR_PARTS),
        "nvfp4_per_token": (4.5, EXPERTS),
        "nvfp4_weight_only": (4.5, LINEAR_PARTS),
    },
    opaque=(option("--quantization-config"), option("--num-gpu-blocks-override"), option("--config")),
)


def _rules(arguments: Arguments) -> Rules:
    if not arguments.has(EXPERT_BALANCING):
        return RULES
    # The count is a flag, a dotted flag or a key in a JSON value.
    redundant = re.findall(r"num.redundant.experts\W+([0-9]{1,9})", " ".join(arguments.words))
    return replace(RULES, uneven_experts=frozenset(), redundant_experts=int(redundant[-1]) if redundant else 0)


def _longest_request(arguments: Arguments, launch: Launch) -> int:
    return as_amount(arguments.value(MEMORY.context) or "", MEMORY.units) or launch.model_context or 0


def _write_limits(arguments: Arguments, launch: Launch, previous: ParallelMapping | None) -> Arguments:
    # The token limit is per rank. Without chunked prefill, vLLM refuses one that is below the longest request.
    unchunked = arguments.has(switch("--no-enable-chunked-prefill"))
    tokens = max(PREFILL_TOKENS_PER_RANK, _longest_request(arguments, launch) if unchunked else 0)
    if launch.phase == "prefill":
        return arguments.setting(BATCH, launch.mapping.attention_dp_size).setting(TOKENS, tokens)
    found = (arguments.value(BATCH), arguments.value(TOKENS))
    stale = has_stale_limits(launch, previous, found, lambda mapping: (mapping.attention_dp_size, tokens))
    return arguments.without(BATCH, TOKENS) if stale else arguments


def _write(arguments: Arguments, launch: Launch) -> Arguments:
    mapping = launch.mapping
    edited = arguments.without(DATA, EXPERT, *OTHER_AXES, *LEFTOVERS).setting(TENSOR, mapping.tensor_size)
    edited = _write_limits(edited, launch, _read(arguments)).updating(option("--nnodes"), launch.nodes)
    if mapping.expert_split == 1:
        edited = edited.without(*NEED_EXPERT_SPLIT)
    if mapping.attention_dp_size == 1:
        edited = edited.without(*NEED_ATTENTION_DP)
    if isinstance(mapping, DEP):
        edited = edited.adding(DATA, mapping.devices)
    if not isinstance(mapping, TP):
        edited = edited.adding(EXPERT)
    if isinstance(mapping, DEP) and launch.nodes > 1 and edited.has(HYBRID_BALANCING):
        return edited.adding(option("--data-parallel-size-local"), launch.gpus_per_pod)
    return edited.without(HYBRID_BALANCING)


def _read(arguments: Arguments) -> ParallelMapping | None:
    tensor, data = arguments.number(TENSOR, 1) or 0, arguments.number(DATA, 1) or 0
    if not is_gpu_count(tensor * data) or any(arguments.number(axis, 1) != 1 for axis in OTHER_AXES):
        return None
    if arguments.has(EXPERT) and arguments.has(DATA) and tensor == 1:
        return DEP(devices=data)
    if data > 1:
        return None
    return TEP(devices=tensor) if arguments.has(EXPERT) else TP(devices=tensor)


ENGINE = Engine(
    name="vllm",
    title="vLLM",
    model_flag=option("--model"),
    settings_file_flag=option("--config"),
    limit_flags=(BATCH, TOKENS),
    memory_flags=MEMORY,
    rules=_rules,
    write=_write,
    read=_read,
    server=("vllm", "serve"),
    write_for_server=_write,
)
