"""The sharding rules and memory flags of vLLM 0.36."""

import re
from dataclasses import replace

from shardplan.compiler.serving.arguments import Arguments, option, switch
from shardplan.compiler.serving.engine import Engine, EngineRules
from shardplan.compiler.serving.memory_settings import ALL_PARTS, EXPERTS, LINEAR_PARTS, MemoryFlags
from shardplan.schemas.serving import ParallelMapping

RULES = EngineRules(
    uneven_experts=frozenset({"mixtral", "qwen", "deepseek"}),
    tensor_within_experts=frozenset({"qwen"}),
    smallest_expert_block=32,
)

EXPERT_BALANCING = switch("--enable-eplb")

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
    unmodelled=(option("--quantization-config"), option("--num-gpu-blocks-override"), option("--config")),
)


def _rules(arguments: Arguments, mapping: ParallelMapping) -> EngineRules:
    # Without expert parallelism, `deploy` removes the load-balancing flags.
    if mapping.expert_split == 1 or not arguments.has(EXPERT_BALANCING):
        return RULES
    # The count is a flag, a dotted flag or a key in a JSON value.
    redundant = re.findall(r"num.redundant.experts\W+([0-9]{1,9})", " ".join(arguments.words))
    return replace(RULES, uneven_experts=frozenset(), redundant_experts=int(redundant[-1]) if redundant else 0)


ENGINE = Engine(name="vllm", title="vLLM", memory_flags=MEMORY, rules=_rules)
