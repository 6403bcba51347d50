"""The LoRA adapters that vLLM serves, and the flags and slots that they need."""

from shardplan.compiler.serving.arguments import Arguments, option, switch
from shardplan.compiler.serving.engine import AdapterLimits, EngineStart
from shardplan.compiler.serving.engine_rules import AdapterSlots
from shardplan.compiler.serving.engines.traits import Trait, has_trait
from shardplan.schemas.serving.adapter import AdapterFeature, ServedAdapter
from shardplan.schemas.serving.shape import ServingShape
from shardplan.schemas.serving.versions import Version

# The first release with each behaviour.
_MIXES_EXPERT_FORMATS = (0, 22, 0)
_SERVES_SCORING_HEADS = (0, 31, 0)
_READS_RANK_PATTERN = (0, 32, 0)
_SKIPS_EMBEDDINGS = (0, 35, 0)

_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
_DEFAULT_LORA_RANK = 16

MIXED_EXPERT_FORMATS = switch("--enable-mixed-moe-lora-format")
LORA = switch("--enable-lora")
LORA_SLOTS = option("--max-loras")
LORA_RANK = option("--max-lora-rank")
_EXPERT_LORA_RANK = option("--max-expert-lora-rank")
_EMBEDDING_LORA = switch("--enable-lora-embedding-modules")


def class_has(release: Version, shape: ServingShape, trait: Trait) -> bool:
    return has_trait("vllm", release, shape.architecture, trait)


def adapter_slots(start: EngineStart) -> AdapterSlots | None:
    arguments = start.arguments
    if not arguments.has(LORA):
        return None
    rank = arguments.number(LORA_RANK, 0) or _DEFAULT_LORA_RANK
    return AdapterSlots(
        count=arguments.number(LORA_SLOTS, 0) or 1,
        rank=rank,
        expert_rank=arguments.number(_EXPERT_LORA_RANK, 0) or rank,
        on_embeddings=start.version < _SKIPS_EMBEDDINGS or arguments.has(_EMBEDDING_LORA),
        fully_sharded=arguments.has(switch("--fully-sharded-loras")),
        fuses_projections=class_has(start.version, start.shape, "fuses_projection_adapters"),
        fuses_experts=class_has(start.version, start.shape, "fuses_expert_adapters")
        and not arguments.has(MIXED_EXPERT_FORMATS),
    )


def adapts_experts(adapter: ServedAdapter | None) -> bool:
    return adapter is not None and not {"fused_experts", "separate_experts"}.isdisjoint(adapter.features)


def adapter_limits(version: Version, shape: ServingShape) -> AdapterLimits:
    served: dict[AdapterFeature, bool] = {
        "rslora": True,
        "embeddings": True,
        "routers": True,
        "tower": class_has(version, shape, "adapts_tower"),
        "fused_qkv": not class_has(version, shape, "splits_qkv"),
        "fused_mlp": not class_has(version, shape, "splits_mlp"),
        "mixed_ranks": True,
        "mixed_scales": version >= _READS_RANK_PATTERN,
        "scoring_head": version >= _SERVES_SCORING_HEADS,
    }
    is_fused = class_has(version, shape, "fuses_expert_adapters")
    served["fused_experts"] = is_fused or version >= _MIXES_EXPERT_FORMATS
    served["separate_experts"] = not is_fused or version >= _MIXES_EXPERT_FORMATS
    skipped: dict[AdapterFeature, bool] = {
        # The class that wraps any transformers model adapts only the projections that it has fused itself.
        "fused_qkv": class_has(version, shape, "wraps_transformers"),
        # vLLM has these under the names of the checkpoint, and peft under those of transformers.
        "fused_experts": class_has(version, shape, "renames_experts"),
    }
    return AdapterLimits(
        features=frozenset(feature for feature, is_served in served.items() if is_served),
        skipped=frozenset(feature for feature, is_skipped in skipped.items() if is_skipped),
        most_rank=_LORA_RANKS[-1],
        takes_lora=not class_has(version, shape, "no_lora"),
    )


def with_adapter(start: EngineStart, adapter: ServedAdapter) -> Arguments:
    rank = next((rank for rank in _LORA_RANKS if rank >= adapter.rank), adapter.rank)
    arguments = start.arguments.without(switch("--no-enable-lora"))
    if arguments.has(LORA) and not arguments.has(LORA_RANK):  # its other adapters rely on the default
        rank = max(rank, _DEFAULT_LORA_RANK)
    arguments = arguments.enabling(LORA).at_least(LORA_RANK, rank)
    is_fused = class_has(start.version, start.shape, "fuses_expert_adapters")
    if ("separate_experts" if is_fused else "fused_experts") in adapter.features:
        arguments = arguments.enabling(MIXED_EXPERT_FORMATS)
    if arguments.has(_EXPERT_LORA_RANK) and adapts_experts(adapter):
        arguments = arguments.at_least(_EXPERT_LORA_RANK, rank)
    if "embeddings" in adapter.features and start.version >= _SKIPS_EMBEDDINGS:
        arguments = arguments.enabling(_EMBEDDING_LORA)
    if "tower" in adapter.features:
        arguments = arguments.enabling(switch("--enable-tower-connector-lora"))
    if "scoring_head" in adapter.features:
        arguments = arguments.setting(option("--runner"), "pooling").setting(option("--convert"), "classify")
        arguments = arguments.at_least(option("--max-lora-cls-labels"), adapter.labels)
    return arguments
