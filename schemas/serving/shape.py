"""What the serving rules know about a model. A size that config.json does not give is None."""

from typing import Annotated, Literal

from pydantic import Field

from shardplan.schemas.base import Count, Frozen, Natural

Part = Literal["attention", "recurrent", "dense", "shared", "experts"]

# Engines have different rules for these families of MoE models. A family is recognised by its config keys.
ExpertDesign = Literal["mixtral", "qwen", "deepseek", "deepseek_v4"]

# Bounded like the counts, so that no product of them overflows a float.
_Bits = Annotated[float, Field(gt=0, lt=2**63)]


class GroupedAttention(Frozen):
    heads: Count | None
    kv_heads: Count | None
    head_size: Natural | None
    value_size: Natural | None
    has_output_gate: bool
    layers: Count
    window_layers: Natural
    """How many of `layers` see only the last `window` tokens."""
    window: Natural


class Indexer(Frozen):
    """Picks the tokens that sparse attention reads, from a cache of its own."""

    heads: Count
    head_size: Count


class LatentAttention(Frozen):
    heads: Count | None
    query_rank: Count | None
    """None where queries are not compressed."""
    kv_rank: Count
    rope_size: Count | None
    nope_size: Count | None
    value_size: Count | None
    indexer: Indexer | None
    layers: Count


class CompressedAttention(Frozen):
    """One shared key/value vector for every few tokens, and an output projection in groups of heads."""

    heads: Count | None
    head_size: Count | None
    query_rank: Count | None
    output_groups: Count
    output_rank: Count | None
    tokens_per_entry: tuple[Count, ...]
    """The compression ratio of each layer that also caches tokens outside its sliding window."""
    window: Natural
    indexer: Indexer | None
    layers: Count


Attention = GroupedAttention | LatentAttention | CompressedAttention


class Recurrent(Frozen):
    """Mamba-2, or a gated delta net, whose key heads take the place of groups."""

    kind: Literal["mamba", "delta_net"]
    heads: Count | None
    head_size: Count | None
    groups: Count | None
    state_size: Count | None
    kernel: Count | None
    state_element_bytes: Count
    layers: Count


class DenseMlp(Frozen):
    width: Count | None
    layers: Count


class ExpertSizes(Frozen):
    design: ExpertDesign
    count: Count | None
    width: Count | None
    input_size: Count | None
    shared_width: Natural | None
    """0 without a shared expert."""
    layers: Count


class WeightFormat(Frozen):
    name: str
    bits: _Bits
    """Bits per weight, including its share of the scales."""
    expert_bits: _Bits
    output_multiple: Count
    """A shard of a layer's outputs must be a multiple of this."""
    input_multiple: Count
    parts: tuple[Part, ...]
    """The parts that are stored in this format."""


class ServingShape(Frozen):
    hidden_size: Count | None
    vocab_size: Count | None
    tied_embeddings: bool
    mlp_matrices: Count
    """3 with a gate, 2 without."""
    context: Count | None
    attention: Attention | None
    recurrent: Recurrent | None
    dense: DenseMlp | None
    experts: ExpertSizes | None
    tower_parameters: Natural
    quantization: WeightFormat | None
    unknown: tuple[str, ...]
    """The config keys that were needed and not found. If there are none, no size above is missing."""
