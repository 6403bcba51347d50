"""Into how many pieces an engine cuts each part of a model."""

import math
from dataclasses import dataclass
from typing import assert_never

from shardplan.compiler.serving.engine import MlpCut, Rules
from shardplan.schemas.serving import ParallelMapping
from shardplan.schemas.serving.shape import ServingShape

# What TensorRT-LLM takes as the block of a model that has none.
_DEFAULT_BLOCK = 128


@dataclass(frozen=True)
class Cuts:
    attention: int
    """Also the recurrent layers and the vocabulary."""
    dense: int
    shared: int
    expert_width: int
    expert_set: int


def is_deepseek_style(shape: ServingShape) -> bool:
    return shape.experts is not None and shape.experts.design in ("deepseek", "deepseek_v4")


def _pieces(cut: MlpCut, width: int | None, shape: ServingShape, mapping: ParallelMapping) -> int:
    match cut:
        case "tensor":
            return mapping.tensor_size
        case "all":
            return mapping.devices
        case "whole":
            return 1
        case "whole_blocks":
            block = shape.quantization.input_multiple if shape.quantization else 1
            blocks, rest = divmod(width or 0, block if block > 1 else _DEFAULT_BLOCK)
            return mapping.tensor_size if rest else math.gcd(blocks, mapping.tensor_size)
        case _:
            assert_never(cut)


def cuts_of(shape: ServingShape, mapping: ParallelMapping, rules: Rules) -> Cuts:
    dense, shared = rules.mlp_cut, rules.mlp_cut
    if is_deepseek_style(shape):
        dense, shared = rules.deepseek_dense_cut, rules.deepseek_shared_cut
    return Cuts(
        attention=mapping.tensor_size,
        dense=_pieces(dense, shape.dense.width if shape.dense else None, shape, mapping),
        shared=_pieces(shared, shape.experts.shared_width if shape.experts else None, shape, mapping),
        expert_width=mapping.devices // mapping.expert_split,
        expert_set=mapping.expert_split,
    )
