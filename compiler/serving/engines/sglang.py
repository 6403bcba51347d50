"""The sharding rules and memory flags of SGLang 0.5.23."""

from dataclasses import replace

from shardplan.compiler.serving.arguments import Arguments, option
from shardplan.compiler.serving.engine import Engine, EngineRules
from shardplan.compiler.serving.memory_settings import ALL_PARTS, EXPERTS, MemoryFlags
from shardplan.schemas.serving import ParallelMapping

RULES = EngineRules(
    mlp_sharding="all",
    replicate_mlp_hint=(
        "the engine arguments --moe-dense-tp-size 1 --moe-a2a-backend deepep keep it whole under TEP and DEP"
    ),
    tensor_within_experts=frozenset({"qwen", "deepseek", "deepseek_v4"}),
    vocabulary="padded_in_recent_releases",
)

ALL_TO_ALL = option("--moe-a2a-backend")
DENSE_TENSOR = option("--moe-dense-tp-size")
REDUNDANT_EXPERTS = option("--ep-num-redundant-experts")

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
    unmodelled=(option("--max-total-tokens"), option("--config")),
)


def _rules(arguments: Arguments, mapping: ParallelMapping) -> EngineRules:
    if mapping.expert_split == 1:  # without expert parallelism, `deploy` removes these flags
        arguments = arguments.without(ALL_TO_ALL, REDUNDANT_EXPERTS)
    return replace(
        RULES,
        deepseek_dense_sharding="replicated" if arguments.value(DENSE_TENSOR) == "1" else "all",
        deepseek_shared_sharding="all" if arguments.value(ALL_TO_ALL) in (None, "none") else "replicated",
        redundant_experts=arguments.number(REDUNDANT_EXPERTS, 0) or 0,
    )


ENGINE = Engine(name="sglang", title="SGLang", memory_flags=MEMORY, rules=_rules)
