"""What the serving rules know about a model. A size that config.json does not give is None."""

from typing import Literal

from shardplan.schemas.base import Frozen

Part = Literal["attention", "recurrent", "dense", "shared", "experts"]

# Engines code some rules per model file. These are the families that differ, told apart by their config keys.
ExpertDesign = Literal["mixtral", "qwen", "deepseek", "deepseek_v4"]


class GroupedAttention(Frozen):
    heads: int | None
    kv_heads: int | None
    head_size: int | None
    value_size: int | None
    has_output_gate: bool
    layers: int
    window_layers: int
    """How many of `layers` see only the last `window` tokens."""
    window: int


class Indexer(Frozen):
    """Picks the tokens that sparse attention reads, from a cache of its own."""

    heads: int
    head_size: int


class LatentAttention(Frozen):
    heads: int | None
    query_rank: int | None
    """None where queries are not compressed."""
    kv_rank: int
    rope_size: int | None
    nope_size: int | None
    value_size: int | None
    indexer: Indexer | None
    layers: int


class CompressedAttention(Frozen):
    """One shared key/value vector for every few tokens, and an output projection in groups of heads."""

    heads: int | None
    head_size: int | None
    query_rank: int | None
    output_groups: int
    output_rank: int | None
    tokens_per_entry: tuple[int, ...]
    """For each layer that keeps more than its window."""
    window: int
    indexer: Indexer | None
    layers: int


Attention = GroupedAttention | LatentAttention | CompressedAttention


class Recurrent(Frozen):
    """Mamba-2, or a gated delta net, whose key heads take the place of groups."""

    kind: Literal["mamba", "delta_net"]
    heads: int | None
    head_size: int | None
    groups: int | None
    state_size: int | None
    kernel: int | None
    state_element_bytes: int
    layers: int


class DenseMlp(Frozen):
    width: int | None
    layers: int


class Experts(Frozen):
    design: ExpertDesign
    count: int | None
    width: int | None
    input_size: int | None
    shared_width: int | None
    """0 without a shared expert."""
    layers: int


class WeightFormat(Frozen):
    name: str
    bits: float
    """For one weight, with its share of the scales."""
    expert_bits: float
    output_multiple: int
    """What a slice of a layer's outputs must be a multiple of."""
    input_multiple: int
    parts: tuple[Part, ...]
    """The parts that are stored in this format."""


class ServingShape(Frozen):
    hidden_size: int | None
    vocab_size: int | None
    tied_embeddings: bool
    mlp_matrices: int
    """3 with a gate, 2 without."""
    context: int | None
    attention: Attention | None
    recurrent: Recurrent | None
    dense: DenseMlp | None
    experts: Experts | None
    tower_parameters: int
    quantization: WeightFormat | None
    unknown: tuple[str, ...]
    """The config keys that were needed and not found. If there are none, no size above is missing."""
