"""How many shards an engine splits each part of a model into."""

import math
from dataclasses import dataclass
from typing import assert_never

from shardplan.compiler.serving.engine import EngineRules, MlpSharding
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


def is_deepseek_style(shape: ServingShape) -> bool:
    return shape.experts is not None and shape.experts.design in ("deepseek", "deepseek_v4")


def _mlp_shards(sharding: MlpSharding, width: int | None, shape: ServingShape, mapping: ParallelMapping) -> int:
    match sharding:
        case "tensor":
            return mapping.tensor_size
        case "all":
            return mapping.devices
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


def shard_counts(shape: ServingShape, mapping: ParallelMapping, rules: EngineRules) -> ShardCounts:
    is_deepseek = is_deepseek_style(shape)
    dense = rules.deepseek_dense_sharding if is_deepseek else rules.mlp_sharding
    shared = rules.deepseek_shared_sharding if is_deepseek else rules.mlp_sharding
    return ShardCounts(
        attention=mapping.tensor_size,
        dense=_mlp_shards(dense, shape.dense.width if shape.dense else None, shape, mapping),
        shared=_mlp_shards(shared, shape.experts.shared_width if shape.experts else None, shape, mapping),
        expert_tensor=mapping.devices // mapping.expert_split,
        expert_parallel=mapping.expert_split,
    )
