"""What an engine's class for an architecture does differently. No config says so: tools/engines asks the classes."""

from functools import cache
from typing import Literal

from shardplan.compiler.serving.engines.trait_table import TRAITS
from shardplan.schemas.serving.versions import Version

Trait = Literal[
    "no_pipeline",
    "no_lora",
    "no_kv_replication",
    "no_dp_attention",  # it shards the heads over all GPUs, whatever the flags say
    "shards_shared_expert",  # also where other classes split the tokens and keep it whole
    "replicates_dense_mlp",  # where it splits the tokens
    "even_experts",  # each GPU must have as many
    "all_gpus_divide_experts_width",  # it asserts that, though it does not split the width so
    "fp32_router",
    "fp32_state",
    "embedding_in_every_stage",
    "head_in_every_stage",
    "whole_tower",
    "tower_fallback",  # it keeps the vision tower whole where the tower's heads do not divide
    "adapts_tower",
    "wraps_transformers",
    "renames_experts",  # they have another path than in transformers, and so in an adapter
    "splits_qkv",  # it takes an adapter for each projection that transformers has as one layer
    "splits_mlp",
    "fuses_projection_adapters",
    "fuses_expert_adapters",
]


@cache
def _architectures_with(engine: str, version: Version, trait: Trait) -> frozenset[str]:
    """By the newest recorded release up to this one, or else by the oldest."""
    releases = TRAITS[engine]
    nearest = max((each for each in releases if each <= version), default=min(releases))
    return frozenset(releases[nearest].get(trait, "").split())


def has_trait(engine: str, version: Version, architecture: str, trait: Trait) -> bool:
    return architecture in _architectures_with(engine, version, trait)
