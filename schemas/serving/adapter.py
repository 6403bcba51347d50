"""An adapter, as a serving engine sees its folder."""

from typing import Literal

from shardplan.schemas.base import Count, Frozen

# What an adapter may have beyond one pair of matrices, of one rank, on some linear layers of the language model.
AdapterFeature = Literal[
    "dora",
    "bias",
    "base_weights",
    "token_rows",
    "scoring_head",
    "embeddings",
    "routers",
    "fused_qkv",
    "fused_mlp",
    "fused_experts",
    "partial_experts",
    "separate_experts",
    "tower",
    "rslora",
    "mixed_ranks",
    "mixed_scales",
    "variant",
]


class ServedAdapter(Frozen):
    method: str = "lora"
    rank: Count = 1
    """The highest of any layer."""
    features: tuple[AdapterFeature, ...] = ()
    labels: Count = 1
    """The outputs of its scoring head."""
    can_merge: bool = True
