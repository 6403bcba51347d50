"""What one GPU holds: weights, and the cache beside them. Only for shapes with no unknown size."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import assert_never

from shardplan.compiler.serving.cuts import Cuts
from shardplan.schemas.serving import CacheDType
from shardplan.schemas.serving.shape import (
    Attention,
    CompressedAttention,
    GroupedAttention,
    Indexer,
    LatentAttention,
    Part,
    Recurrent,
    ServingShape,
)

_UNQUANTIZED_BITS = 16
_FP8_BLOCK = 128
_FP32_BYTES = 4


def _known(size: int | None) -> int:
    assert size is not None
    return size


def _local_kv_size(attention: GroupedAttention, pieces: int) -> int:
    heads = max(1, _known(attention.kv_heads) // pieces)
    return heads * (_known(attention.head_size) + _known(attention.value_size))


def _local_convolution_size(layer: Recurrent, pieces: int) -> int:
    groups = max(1, _known(layer.groups) // pieces)
    return _known(layer.heads) // pieces * _known(layer.head_size) + 2 * groups * _known(layer.state_size)


def _attention_parameters(attention: Attention, hidden: int, pieces: int) -> int:
    heads = _known(attention.heads) // pieces
    match attention:
        case GroupedAttention():
            query = _known(attention.head_size) * (2 if attention.has_output_gate else 1)
            return hidden * (heads * (query + _known(attention.value_size)) + _local_kv_size(attention, pieces))
        case LatentAttention(query_rank=query_rank, kv_rank=kv_rank, indexer=indexer):
            nope, rope, value = _known(attention.nope_size), _known(attention.rope_size), _known(attention.value_size)
            whole = hidden * ((query_rank or 0) + kv_rank + rope)
            if indexer is not None:
                whole += indexer.head_size * (hidden + indexer.heads * (query_rank or hidden))
            return whole + heads * ((query_rank or hidden) * (nope + rope) + kv_rank * (nope + value) + value * hidden)
        case CompressedAttention():
            size, query_rank, rank = map(_known, (attention.head_size, attention.query_rank, attention.output_rank))
            whole = hidden * (query_rank + 3 * size)  # key/value, and the compressor's value and gate
            return whole + heads * size * (query_rank + rank) + attention.output_groups // pieces * rank * hidden
        case _:
            assert_never(attention)


def local_parameters(shape: ServingShape, cuts: Cuts, redundant_experts: int = 0) -> Iterator[tuple[Part | None, int]]:
    """The matrices on the fullest GPU. None marks those that are never quantised."""
    hidden, pieces = _known(shape.hidden_size), cuts.attention
    yield None, math.ceil(_known(shape.vocab_size) / pieces) * hidden * (1 if shape.tied_embeddings else 2)
    yield None, shape.tower_parameters
    if attention := shape.attention:
        yield "attention", attention.layers * _attention_parameters(attention, hidden, pieces)
    if layer := shape.recurrent:
        gate_and_output = 2 * (_known(layer.heads) // pieces) * _known(layer.head_size)
        yield "recurrent", layer.layers * hidden * (_local_convolution_size(layer, pieces) + gate_and_output)
    if dense := shape.dense:
        yield "dense", dense.layers * shape.mlp_matrices * hidden * _known(dense.width) // cuts.dense
    if experts := shape.experts:
        matrices, count = experts.layers * shape.mlp_matrices, _known(experts.count)
        held = math.ceil((count + redundant_experts) / cuts.expert_set)
        yield "experts", matrices * held * _known(experts.input_size) * _known(experts.width) // cuts.expert_width
        yield "shared", matrices * hidden * _known(experts.shared_width) // cuts.shared
        yield None, experts.layers * hidden * count  # the routers


def weight_bytes(shape: ServingShape, cuts: Cuts, redundant_experts: int) -> int:
    def bits(part: Part | None) -> float:
        stored = shape.quantization
        if stored is None or part not in stored.parts:
            return _UNQUANTIZED_BITS
        return stored.expert_bits if part == "experts" else stored.bits

    return round(sum(bits(part) * count for part, count in local_parameters(shape, cuts, redundant_experts)) / 8)


@dataclass(frozen=True)
class Cache:
    """Bytes on one GPU."""

    per_token: int = 0
    per_window_token: int = 0
    window: int = 0
    state: int = 0

    @property
    def per_request(self) -> int:
        return self.per_window_token * self.window + self.state

    def of_request(self, tokens: int) -> int:
        return self.per_token * tokens + self.per_window_token * min(tokens, self.window) + self.state


def _fp8_with_scales(size: int) -> int:
    return size + _FP32_BYTES * math.ceil(size / _FP8_BLOCK)


def _index_entry(indexer: Indexer | None) -> int:
    return 0 if indexer is None else _fp8_with_scales(indexer.head_size)


def _state_bytes(layer: Recurrent | None, pieces: int) -> int:
    if layer is None:
        return 0
    convolution = (_known(layer.kernel) - 1) * _local_convolution_size(layer, pieces)
    state = _known(layer.heads) // pieces * _known(layer.head_size) * _known(layer.state_size)
    return layer.layers * (2 * convolution + layer.state_element_bytes * state)


def cache_of(shape: ServingShape, pieces: int, dtype: CacheDType) -> Cache:
    element, state = (1 if dtype == "fp8" else 2), _state_bytes(shape.recurrent, pieces)
    match attention := shape.attention:
        case None:
            return Cache(state=state)
        case GroupedAttention():
            entry, windowed = element * _local_kv_size(attention, pieces), attention.window_layers
            return Cache(entry * (attention.layers - windowed), entry * windowed, attention.window, state)
        case LatentAttention():
            entry = element * (attention.kv_rank + _known(attention.rope_size))
            if dtype == "fp8" and attention.indexer is not None:  # the sparse kernels keep positions in bf16
                entry = _fp8_with_scales(attention.kv_rank) + 2 * _known(attention.rope_size)
            return Cache(attention.layers * (entry + _index_entry(attention.indexer)), state=state)
        case CompressedAttention(tokens_per_entry=ratios):
            entry, index = element * _known(attention.head_size), _index_entry(attention.indexer)
            # Only the least compressed layers have an indexer.
            per_token = sum((entry + (index if ratio == min(ratios) else 0)) / ratio for ratio in ratios)
            return Cache(math.ceil(per_token), entry * attention.layers, attention.window, state)
        case _:
            assert_never(attention)
