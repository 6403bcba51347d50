"""How many shards an engine splits each part of a model into."""

import math
from dataclasses import dataclass
from typing import assert_never

from shardplan.compiler.serving.engine_rules import MXFP4_TILE, EngineRules, MlpSharding, TowerSharding
from shardplan.schemas.serving import ParallelMapping
from shardplan.schemas.serving.shape import ServingShape

# The block size that TensorRT-LLM assumes for a model that is not quantised in blocks.
_DEFAULT_BLOCK = 128


@dataclass(frozen=True)
class ShardCounts:
    attention: int
    """Also for the recurrent layers and the vocabulary."""
    dense: int
    shared: int
    expert_tensor: int
    """Shards of each routed expert's matrices."""
    expert_parallel: int
    """Groups that the routed experts are divided into."""
    redundant_experts: int = 0
    tower: int = 1
    """0 if the vision tower is not loaded."""
    head: int = 1
    """What the vocabulary must divide by."""
    mxfp4_tile: int = MXFP4_TILE


def is_deepseek_style(shape: ServingShape) -> bool:
    return shape.experts is not None and shape.experts.design in ("deepseek", "deepseek_v4")


def _mlp_shards(sharding: MlpSharding, width: int | None, shape: ServingShape, mapping: ParallelMapping) -> int:
    match sharding:
        case "tensor":
            return mapping.tensor_size
        case "all":  # without experts, the data-parallel groups are whole copies of the model
            return mapping.stage_devices if shape.experts else mapping.tensor_size
        case "replicated":
            return 1
        case "whole_blocks":
            block = _DEFAULT_BLOCK
            if shape.quantization and shape.quantization.input_multiple > 1:
                block = shape.quantization.input_multiple
            blocks, remainder = divmod(width or 0, block)
            return mapping.tensor_size if remainder else math.gcd(blocks, mapping.tensor_size)
        case _:
            assert_never(sharding)


def _tower_shards(sharding: TowerSharding, shape: ServingShape, tensor_size: int) -> int:
    if sharding == "absent":
        return 0
    heads = shape.tower.heads if shape.tower else None
    is_replicated = sharding == "replicated" or heads is None or (sharding == "if_even" and heads % tensor_size)
    return 1 if is_replicated else tensor_size


def shard_counts(shape: ServingShape, mapping: ParallelMapping, rules: EngineRules) -> ShardCounts:
    return ShardCounts(
        attention=mapping.tensor_size if rules.has_dp_attention else mapping.stage_devices,
        dense=_mlp_shards(rules.dense_sharding, shape.dense.width if shape.dense else None, shape, mapping),
        shared=_mlp_shards(
            rules.shared_sharding, shape.experts.shared_width if shape.experts else None, shape, mapping
        ),
        expert_tensor=mapping.stage_devices // mapping.expert_split,
        expert_parallel=mapping.expert_split,
        redundant_experts=rules.redundant_experts,
        tower=_tower_shards(rules.tower_sharding, shape, mapping.tensor_size),
        head=_mlp_shards(rules.head_sharding, None, shape, mapping),
        mxfp4_tile=rules.mxfp4_tile,
    )
