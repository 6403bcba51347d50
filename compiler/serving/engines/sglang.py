"""The sharding rules, memory flags and adapters of SGLang. tools/engines holds them against 0.5.21 and 1.0.1."""

from shardplan.compiler.serving.arguments import Arguments, listing, option, switch
from shardplan.compiler.serving.engine import AdapterLimits, Engine, EngineStart
from shardplan.compiler.serving.engine_rules import STATE_ELEMENT_BYTES, AdapterSlots, CacheLayout, EngineRules
from shardplan.compiler.serving.engines.traits import has_trait
from shardplan.compiler.serving.memory_settings import ALL_PARTS, EXPERTS, MemoryFlags
from shardplan.compiler.serving.shard_counts import is_deepseek_style
from shardplan.schemas.serving.adapter import ServedAdapter
from shardplan.schemas.serving.shape import ServingShape
from shardplan.schemas.serving.versions import Version

# The first release with each behaviour.
_PADS_VOCABULARY = (0, 5, 23)
_REFINES_FP8_BLOCKS = (1, 0, 0)

_DEFAULT_LORA_SLOTS = 8
_REPLICATE_MLP = "the engine arguments --moe-dense-tp-size 1 --moe-a2a-backend deepep keep it whole under TEP and DEP"

LORA_PATHS = listing("--lora-paths")
_LORA = switch("--enable-lora")
LORA_SLOTS = option("--max-device-loras", "--max-loras-per-batch")
_LORA_RANK = option("--max-lora-rank")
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
    counts=(LORA_SLOTS, _LORA_RANK),
    unmodelled=(option("--max-total-tokens"), option("--config")),
)


def uses_all_to_all(arguments: Arguments) -> bool:
    return arguments.value(ALL_TO_ALL) not in (None, "none")


def _adapter_slots(start: EngineStart) -> AdapterSlots | None:
    """SGLang takes the rank and the layers from the adapters that it starts with, unless flags give them."""
    rank = start.arguments.number(_LORA_RANK, 0) or (start.adapter.rank if start.adapter else 0)
    if not rank or not (start.arguments.has(_LORA) or start.arguments.has(LORA_PATHS)):
        return None
    features = start.adapter.features if start.adapter else ()
    return AdapterSlots(
        count=start.arguments.number(LORA_SLOTS, 0) or _DEFAULT_LORA_SLOTS,
        rank=rank,
        expert_rank=rank if start.adapter is None or "separate_experts" in features else 0,
        on_embeddings="embeddings" in features,
    )


def _against_pipelines(arguments: Arguments) -> str | None:
    is_prefill = arguments.value(option("--disaggregation-mode")) == "prefill"
    conflicts = {
        "--speculative-algorithm": arguments.has(option("--speculative-algorithm")) and not is_prefill,
        "--scheduler-recv-interval": (arguments.number(option("--scheduler-recv-interval"), 1) or 1) > 1,
        "--min-free-slots-delay": arguments.has(option("--min-free-slots-delay")),
    }
    return next((flag for flag, is_set in conflicts.items() if is_set), None)


def _refusal(start: EngineStart) -> tuple[str, str] | None:
    mapping, architecture = start.mapping, start.shape.architecture
    if mapping.stages > 1 and has_trait("sglang", start.version, architecture, "no_pipeline"):
        return f"the class for {architecture} has no pipeline parallelism", "leave PP out"
    if mapping.stages > 1 and (flag := _against_pipelines(start.arguments)):
        return f"{flag} does not work with pipeline parallelism", "remove that flag, or leave PP out"
    spans_nodes = mapping.devices > (start.node_size or mapping.devices)
    if mapping.data_groups > 1 and spans_nodes and not start.shape.experts:
        return "the copies of a model without experts cannot span nodes", "leave DP out, and run more workers"
    if start.adapter and start.shape.experts and mapping.attention_dp_size > 1 and mapping.tensor_size > 1:
        return (
            "LoRA adapters need one GPU for each data-parallel attention rank",
            "use TEP or DEP, or merge the adapter",
        )
    return None


def _rules(start: EngineStart) -> EngineRules:
    arguments, shape = start.arguments, start.shape
    if start.mapping.expert_split == 1:  # without expert parallelism, `deploy` removes these flags
        arguments = arguments.without(ALL_TO_ALL, REDUNDANT_EXPERTS)
    is_deepseek = is_deepseek_style(shape)
    has_whole_tower = has_trait("sglang", start.version, shape.architecture, "whole_tower")
    state_type = arguments.value(option("--mamba-ssm-dtype"))
    return EngineRules(
        refusal=_refusal(start),
        has_dp_attention=not (
            shape.experts and has_trait("sglang", start.version, shape.architecture, "no_dp_attention")
        ),
        dense_sharding="replicated" if is_deepseek and arguments.value(DENSE_TENSOR) == "1" else "all",
        shared_sharding="replicated" if is_deepseek and uses_all_to_all(arguments) else "all",
        replicate_mlp_hint=_REPLICATE_MLP if is_deepseek else "",
        tower_sharding="replicated" if has_whole_tower or arguments.has(switch("--mm-enable-dp-encoder")) else "tensor",
        replicate_tower_hint="the engine argument --mm-enable-dp-encoder keeps it whole",
        redundant_experts=arguments.number(REDUNDANT_EXPERTS, 0) or 0,
        tensor_within_experts=frozenset({"qwen", "deepseek", "deepseek_v4"}),
        refines_blocks=frozenset({"fp8"} if start.version >= _REFINES_FP8_BLOCKS else ()),
        vocabulary="padded_to_fit" if start.version >= _PADS_VOCABULARY else "padded_to_64",
        head_sharding="tensor" if arguments.has(switch("--enable-dp-lm-head")) else "all",
        cache=CacheLayout(state_element_bytes=STATE_ELEMENT_BYTES.get(state_type or "")),
        adapter_slots=_adapter_slots(start),
    )


def _adapter_limits(version: Version, shape: ServingShape) -> AdapterLimits:
    return AdapterLimits(features=frozenset({"embeddings", "fused_qkv", "fused_mlp", "separate_experts"}))


def _with_adapter(start: EngineStart, adapter: ServedAdapter) -> Arguments:
    arguments = start.arguments.enabling(_LORA)
    if start.shape.experts and start.mapping.attention_dp_size > 1:  # the default backend has no DP attention
        arguments = arguments.setting(option("--lora-backend"), "triton")
    if arguments.has(LORA_PATHS) and not arguments.has(_LORA_RANK):  # the flag could be too low for its other adapters
        return arguments
    return arguments.at_least(_LORA_RANK, adapter.rank)


ENGINE = Engine(
    name="sglang",
    title="SGLang",
    newest=(1, 0, 1),
    memory_flags=MEMORY,
    rules=_rules,
    adapter_limits=_adapter_limits,
    with_adapter=_with_adapter,
)
