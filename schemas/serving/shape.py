"""What the serving rules know about a model. A size that config.json does not give is None.

Fields with a default only refine a verdict, so they are left out of a plan's fingerprint.
"""

from typing import Annotated, Literal, TypeVar

from pydantic import Field

from shardplan.schemas.base import Count, Frozen, Natural, Unhashed

Part = Literal["attention", "recurrent", "dense", "shared", "experts"]
# What a checkpoint may store in a format of its own. An output projection otherwise follows its part.
Projection = Literal[Part, "attention_output", "recurrent_output", "head"]

# The letters of `ServingShape.layer_kinds`. An indexed or a compressed layer also has the letter of its attention.
FULL, WINDOW, RECURRENT, DENSE, EXPERTS, INDEXED, COMPRESSED = "FWRDEIC"

# Engines have different rules for these families of MoE models. A family is recognised by its config keys.
ExpertDesign = Literal["mixtral", "qwen", "deepseek", "deepseek_v4"]

# Bounded like the counts, so that no product of them overflows a float.
_Bits = Annotated[float, Field(gt=0, lt=2**63)]


_Field = TypeVar("_Field")
_Refinement = Annotated[_Field, Unhashed.GUARD]


class Indexer(Frozen):
    """Picks the tokens that sparse attention reads, from a cache of its own."""

    heads: Count
    head_size: Count
    selected: _Refinement[Count | None] = None
    """How many tokens it picks."""


class WindowHeads(Frozen):
    """The sizes of the windowed layers, where they are not those of the others."""

    heads: Count | None
    kv_heads: Count | None
    head_size: Natural | None
    value_size: Natural | None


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
    window_heads: _Refinement[WindowHeads | None] = None
    indexer: _Refinement[Indexer | None] = None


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
    active: _Refinement[Count] = 1
    """How many experts each token goes to."""


class Tower(Frozen):
    """The sizes of a vision encoder that tensor parallelism must divide."""

    heads: Count | None
    width: Count | None


class Storage(Frozen):
    """How one projection is stored. The fields are those of `WeightFormat`, and `bits` is the mean over the layers."""

    projection: Projection
    name: str
    bits: _Bits
    output_multiple: Count
    input_multiple: Count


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
    exceptions: _Refinement[tuple[Storage, ...]] = ()
    """The projections that are stored in another way than the fields above say."""

    def storage(self, projection: Projection) -> Storage | None:
        """None if the projection is not quantised."""
        if found := next((each for each in self.exceptions if each.projection == projection), None):
            return found
        if projection.removesuffix("_output") not in self.parts:
            return None
        is_mxfp4 = projection == "experts" and self.expert_bits != self.bits
        return Storage(
            projection=projection,
            name="mxfp4" if is_mxfp4 else self.name,
            bits=self.expert_bits if is_mxfp4 else self.bits,
            output_multiple=1 if is_mxfp4 else self.output_multiple,
            input_multiple=1 if is_mxfp4 else self.input_multiple,
        )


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
    architecture: _Refinement[str] = ""
    """Looks up what an engine's own class for the model does differently."""
    layer_kinds: _Refinement[str] = ""
    """A word of letters for each layer, in order, as in "WE FE". Empty if the depth is not known."""
    tower: _Refinement[Tower | None] = None
    has_fp8_cache: _Refinement[bool] = False
    """Whether the checkpoint asks for an FP8 KV cache."""
