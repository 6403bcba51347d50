"""The sharding rules and memory flags of vLLM. tools/engines holds them against 0.31 and 0.36."""

import re

from shardplan.compiler.serving.arguments import Arguments, as_amount, option, switch
from shardplan.compiler.serving.engine import Engine, EngineStart
from shardplan.compiler.serving.engine_rules import (
    MXFP4_TILE,
    STATE_ELEMENT_BYTES,
    USABLE_SHARE,
    CacheLayout,
    EngineRules,
    StagePart,
    TowerSharding,
)
from shardplan.compiler.serving.engines.vllm_adapters import (
    LORA,
    LORA_RANK,
    LORA_SLOTS,
    adapter_limits,
    adapter_slots,
    adapts_experts,
    class_has,
    with_adapter,
)
from shardplan.compiler.serving.memory_settings import ALL_PARTS, EXPERTS, LINEAR_PARTS, MemoryFlags
from shardplan.compiler.serving.stages import stages_of
from shardplan.schemas.base import GIB
from shardplan.schemas.serving.shape import CompressedAttention, GroupedAttention, Part

# The first release with each behaviour.
_TAKES_92_PERCENT = (0, 20, 0)
_REFINES_FP8_BLOCKS = (0, 29, 0)
_MEASURES_FREE_MEMORY = (0, 34, 0)
_RESTRICTS_ADAPTERS = (0, 36, 0)
# These came after 0.31 and by 0.36. The releases in between get the larger estimate.
_CHECKPOINTS_STATE = (0, 32, 0)
_HAS_ONE_TOWER = (0, 36, 0)
_HAS_SMALL_TILES = (0, 36, 0)

# An allowance for the activations, CUDA graphs and context that vLLM measures and leaves room for.
_MEASURED_BYTES = 2 * GIB
_BLOCK_TOKENS = 64
_BATCHED_BACKENDS = ("deepep_low_latency", "nixl_ep", "mooncake_ep", "alltoall_batched")
BATCHED_BACKEND_TOKENS = 256

EXPERT_BALANCING = switch("--enable-eplb")
ELASTIC_EXPERTS = switch("--enable-elastic-ep")
HYBRID_BALANCING = switch("--data-parallel-hybrid-lb", "-dph")
EXTERNAL_BALANCING = switch("--data-parallel-external-lb", "-dpe")
TOKENS = option("--max-num-batched-tokens")
WITHOUT_CHUNKS = switch("--no-enable-chunked-prefill")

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
    counts=(LORA_SLOTS, LORA_RANK),
    unmodelled=(
        option("--lora-target-modules"),
        option("--quantization-config"),
        option("--num-gpu-blocks-override"),
        option("--config"),
    ),
)


def uses_batched_backend(arguments: Arguments, spreads_experts: bool, attention_ranks: int) -> bool:
    """Such an all-to-all backend lowers the default token limit."""
    return spreads_experts and attention_ranks > 1 and arguments.value(option("--all2all-backend")) in _BATCHED_BACKENDS


def _batch_tokens(start: EngineStart) -> int:
    """The token limit of one batch. Its default depends on the GPU."""
    arguments, mapping, memory = start.arguments, start.mapping, start.memory_bytes or 0
    if given := as_amount(arguments.value(TOKENS) or "", MEMORY.units):
        return given
    if arguments.has(WITHOUT_CHUNKS):
        return as_amount(arguments.value(MEMORY.context) or "", MEMORY.units) or start.shape.context or 0
    if uses_batched_backend(arguments, mapping.expert_split > 1, mapping.attention_dp_size):
        return BATCHED_BACKEND_TOKENS
    if memory >= 160 * GIB:
        return 16384
    return 8192 if memory >= 70 * GIB and "a100" not in start.device else 2048


def _cache_layout(start: EngineStart) -> CacheLayout:
    arguments, shape = start.arguments, start.shape
    state_type = arguments.value(option("--mamba-ssm-cache-dtype"))
    state_bytes = 4 if class_has(start.version, shape, "fp32_state") else None
    # Each stage runs a batch, and the scheduler prepares one more.
    batches = start.mapping.stages + (not arguments.has(switch("--no-async-scheduling")))
    # Prefix caching keeps the last state beside the running one, and newer releases a checkpoint too.
    cached_states = 3 if start.version >= _CHECKPOINTS_STATE else 2
    return CacheLayout(
        dtype="fp8" if isinstance(shape.attention, CompressedAttention) else None,
        block_tokens=arguments.number(option("--block-size"), 0) or _BLOCK_TOKENS,
        batch_tokens=batches * _batch_tokens(start),
        state_element_bytes=STATE_ELEMENT_BYTES.get(state_type or "", state_bytes),
        state_copies=1 if arguments.has(switch("--no-enable-prefix-caching")) else cached_states,
        pads_state=True,
    )


def _usable_share(start: EngineStart) -> float:
    if start.version < _TAKES_92_PERCENT:
        return USABLE_SHARE
    if start.version < _MEASURES_FREE_MEMORY or not start.memory_bytes:
        return 0.92
    return max(0.92, 1 - _MEASURED_BYTES / start.memory_bytes)


def _tower_sharding(start: EngineStart) -> TowerSharding:
    if start.arguments.has(switch("--language-model-only")):
        return "absent"
    is_asked = start.arguments.value(option("--mm-encoder-tp-mode")) == "data"
    if is_asked or class_has(start.version, start.shape, "whole_tower"):
        return "replicated"
    return "if_even" if class_has(start.version, start.shape, "tower_fallback") else "tensor"


def _in_every_stage(start: EngineStart) -> frozenset[StagePart]:
    repeated: dict[StagePart, bool] = {
        "embedding": class_has(start.version, start.shape, "embedding_in_every_stage"),
        "head": class_has(start.version, start.shape, "head_in_every_stage"),
        "tower": start.version < _HAS_ONE_TOWER,
    }
    return frozenset(part for part, is_repeated in repeated.items() if is_repeated)


def _refusal(start: EngineStart, balances_experts: bool) -> tuple[str, str] | None:
    arguments, mapping, architecture = start.arguments, start.mapping, start.shape.architecture
    if mapping.stages > 1 and class_has(start.version, start.shape, "no_pipeline"):
        return f"the class for {architecture} has no pipeline parallelism", "leave PP out"
    if mapping.stages > 1 and mapping.expert_split > 1 and arguments.has(ELASTIC_EXPERTS):
        return "--enable-elastic-ep does not work with pipeline parallelism", "remove that flag, or leave PP out"
    width = start.shape.experts.width if start.shape.experts else None
    if width and width % mapping.devices and class_has(start.version, start.shape, "all_gpus_divide_experts_width"):
        return (
            f"the class for {architecture} wants all its GPUs to divide the expert width of {width}",
            "use another count",
        )
    if not arguments.has(LORA):
        return None
    if class_has(start.version, start.shape, "no_lora"):
        return f"the class for {architecture} takes no LoRA adapters", "remove --enable-lora"
    if adapts_experts(start.adapter) and not all(each.experts for each in stages_of(start.shape, mapping.stages, True)):
        return "a stage without experts refuses an adapter that has some", "use fewer stages"
    if start.version >= _RESTRICTS_ADAPTERS and balances_experts:
        return "LoRA adapters cannot be served with --enable-eplb", "remove that flag, or merge the adapter"
    is_balanced_outside = arguments.has(HYBRID_BALANCING) or arguments.has(EXTERNAL_BALANCING)
    if (
        start.version >= _RESTRICTS_ADAPTERS
        and is_balanced_outside
        and mapping.attention_dp_size > 1
        and start.shape.experts
    ):
        return "LoRA adapters on data-parallel ranks need vLLM's own load balancer", "merge the adapter, or use TEP"
    return None


def _rules(start: EngineStart) -> EngineRules:
    arguments, mapping, shape = start.arguments, start.mapping, start.shape
    # Without expert parallelism, `deploy` removes the load-balancing flags.
    balances = mapping.expert_split > 1 and arguments.has(EXPERT_BALANCING)
    # The count is a flag, a dotted flag or a key in a JSON value.
    redundant = re.findall(r"num.redundant.experts\W+([0-9]{1,9})", " ".join(arguments.words)) if balances else []
    attention = shape.attention
    is_compressed = isinstance(attention, CompressedAttention)
    padded: dict[Part, bool] = {
        # Keys and values of different sizes have a loader of their own, which pads them.
        "attention": isinstance(attention, GroupedAttention) and attention.head_size != attention.value_size,
        "shared": is_compressed,
    }
    # The tokens of an attention group are then split among its GPUs, and each runs the whole shared expert.
    splits_tokens = mapping.expert_split > 1 and mapping.attention_dp_size > 1
    has_even_backend = "mega_moe" in (arguments.value(option("--moe-backend")) or "")
    return EngineRules(
        refusal=_refusal(start, balances),
        replicates_kv_heads=not class_has(start.version, shape, "no_kv_replication"),
        dense_sharding="replicated"
        if splits_tokens and class_has(start.version, shape, "replicates_dense_mlp")
        else "tensor",
        shared_sharding="replicated"
        if splits_tokens and not class_has(start.version, shape, "shards_shared_expert")
        else "tensor",
        tower_sharding=_tower_sharding(start),
        replicate_tower_hint="the engine arguments --mm-encoder-tp-mode data keep it whole",
        uneven_experts=not (balances or has_even_backend or class_has(start.version, shape, "even_experts")),
        redundant_experts=int(redundant[-1]) if redundant else 0,
        tensor_within_experts=frozenset({"qwen"}),
        refines_blocks=frozenset({"fp8", "integer"} if start.version >= _REFINES_FP8_BLOCKS else {"integer"}),
        pads_blocks=frozenset(part for part, is_padded in padded.items() if is_padded),
        spares_last_stage=True,
        in_every_stage=_in_every_stage(start),
        mxfp4_tile=2 * MXFP4_TILE if is_compressed and start.version < _HAS_SMALL_TILES else MXFP4_TILE,
        router_bits=32 if class_has(start.version, shape, "fp32_router") else 16,
        usable_share=_usable_share(start),
        cache=_cache_layout(start),
        adapter_slots=adapter_slots(start),
    )


ENGINE = Engine(
    name="vllm",
    title="vLLM",
    newest=(0, 36, 0),
    memory_flags=MEMORY,
    rules=_rules,
    adapter_limits=adapter_limits,
    with_adapter=with_adapter,
)
