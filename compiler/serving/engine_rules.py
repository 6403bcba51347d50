"""What one release of an engine does with one model and one mapping. The defaults are the strictest common case."""

from dataclasses import dataclass, field
from typing import Literal

from shardplan.schemas.serving import CacheDType
from shardplan.schemas.serving.shape import ExpertDesign, Part

# How an engine shards a dense MLP or a shared expert:
#   tensor        by the tensor-parallel size, like attention
#   all           over every GPU of a stage
#   replicated    not at all
#   whole_blocks  by the largest divisor of the tensor-parallel size that leaves whole quantisation blocks
MlpSharding = Literal["tensor", "all", "replicated", "whole_blocks"]

# "if_even" shards a vision tower like "tensor" where its heads divide, and replicates it otherwise.
TowerSharding = Literal["tensor", "if_even", "replicated", "absent"]

StagePart = Literal["embedding", "head", "tower"]

# The share of a GPU that the weights and the KV cache may take. Activations and the engine need the rest.
USABLE_SHARE = 0.9
MXFP4_TILE = 64
# For each type that an engine's flag can give to recurrent state.
STATE_ELEMENT_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}


@dataclass(frozen=True)
class CacheLayout:
    """What an engine adds to the KV cache that the model itself needs."""

    dtype: CacheDType | None = None
    """The type that it picks for this model, unless its arguments set one."""
    block_tokens: int = 1
    batch_tokens: int = 0
    """The most tokens in its running batches. A windowed layer keeps them beside its window."""
    state_element_bytes: int | None = None
    """Replaces the config's type for recurrent state."""
    state_copies: int = 1
    pads_state: bool = False
    """Whether a layer's recurrent state takes a whole number of attention blocks."""


@dataclass(frozen=True)
class AdapterSlots:
    """The room that an engine keeps on each GPU for LoRA adapters."""

    count: int
    rank: int
    expert_rank: int
    on_embeddings: bool = False
    fully_sharded: bool = False
    fuses_projections: bool = False
    """Whether the query, key and value share one pair, as do the gate and the up projection."""
    fuses_experts: bool = False
    """Whether an expert's gate and up projection share one pair."""


@dataclass(frozen=True)
class EngineRules:
    refusal: tuple[str, str] | None = None
    """Why the engine has no such layout at all, and a hint."""
    has_dp_attention: bool = True
    """If not, it shards the heads over every GPU of a stage whatever the mapping says."""
    replicates_kv_heads: bool = True
    dense_sharding: MlpSharding = "tensor"
    shared_sharding: MlpSharding = "tensor"
    replicate_mlp_hint: str = ""
    """Tells the user how to make the engine replicate the dense MLP and the shared expert."""
    tower_sharding: TowerSharding = "tensor"
    replicate_tower_hint: str = ""
    uneven_experts: bool = False
    """Whether some GPUs may have more experts than others."""
    redundant_experts: int = 0
    """Extra copies of experts that the engine adds to balance the load."""
    tensor_within_experts: frozenset[ExpertDesign] = frozenset()
    """Designs whose tensor-parallel size may not exceed the number of experts."""
    refines_blocks: frozenset[Literal["fp8", "integer"]] = frozenset()
    """If a shard would split an expert's quantisation block, the engine uses smaller blocks in these formats."""
    pads_blocks: frozenset[Part] = frozenset()
    """The parts whose shards it pads to whole blocks."""
    vocabulary: Literal["padded_to_64", "padded_to_fit"] = "padded_to_64"
    head_sharding: MlpSharding = "tensor"
    spares_last_stage: bool = False
    """Whether the last stage, which has the head, gets none of the layers that do not divide."""
    in_every_stage: frozenset[StagePart] = frozenset({"tower"})
    """What it builds in each pipeline stage, though only the first or the last uses it."""
    mxfp4_tile: int = MXFP4_TILE
    """It pads each shard of an MXFP4 expert to whole tiles of its kernel."""
    router_bits: int = 16
    usable_share: float = USABLE_SHARE
    """Unless its arguments set another."""
    cache: CacheLayout = field(default_factory=CacheLayout)
    adapter_slots: AdapterSlots | None = None
