"""The bytes of weights and of KV cache on one GPU. Only for shapes with no unknown size."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import assert_never

from shardplan.compiler.serving.shard_counts import ShardCounts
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
    WeightFormat,
)

_UNQUANTIZED_BITS = 16
_FP8_BLOCK = 128
_FP32_BYTES = 4


def _known(size: int | None) -> int:
    """Narrows the type. No size is None here, because a shape with an unknown size gets no estimate."""
    return size or 0


def _local_kv_size(attention: GroupedAttention, shards: int) -> int:
    heads = max(1, _known(attention.kv_heads) // shards)
    return heads * (_known(attention.head_size) + _known(attention.value_size))


def _local_convolution_size(layer: Recurrent, shards: int) -> int:
    groups = max(1, _known(layer.groups) // shards)
    return _known(layer.heads) // shards * _known(layer.head_size) + 2 * groups * _known(layer.state_size)


def _attention_parameters(attention: Attention, hidden: int, shards: int) -> int:
    """The parameters of one attention layer on one GPU."""
    heads = _known(attention.heads) // shards
    match attention:
        case GroupedAttention():
            query = _known(attention.head_size) * (2 if attention.has_output_gate else 1)
            return hidden * (heads * (query + _known(attention.value_size)) + _local_kv_size(attention, shards))
        case LatentAttention(query_rank=query_rank, kv_rank=kv_rank, indexer=indexer):
            nope, rope, value = map(_known, (attention.nope_size, attention.rope_size, attention.value_size))
            query_input = query_rank or hidden
            replicated = hidden * ((query_rank or 0) + kv_rank + rope)
            if indexer is not None:
                replicated += indexer.head_size * (hidden + indexer.heads * query_input)
            per_head = query_input * (nope + rope) + kv_rank * (nope + value) + value * hidden
            return replicated + heads * per_head
        case CompressedAttention():
            size, query_rank, rank = map(_known, (attention.head_size, attention.query_rank, attention.output_rank))
            replicated = hidden * (query_rank + 3 * size)  # key/value, and the compressor's value and gate
            groups = attention.output_groups // shards
            return replicated + heads * size * (query_rank + rank) + groups * rank * hidden
        case _:
            assert_never(attention)


def local_parameters(
    shape: ServingShape, shards: ShardCounts, redundant_experts: int = 0
) -> Iterator[tuple[Part | None, int]]:
    """The parameters of each part on the GPU with the most experts. The part is None if never quantised."""
    hidden = _known(shape.hidden_size)
    embeddings = 1 if shape.tied_embeddings else 2
    yield None, embeddings * math.ceil(_known(shape.vocab_size) / shards.attention) * hidden
    yield None, shape.tower_parameters
    if attention := shape.attention:
        yield "attention", attention.layers * _attention_parameters(attention, hidden, shards.attention)
    if layer := shape.recurrent:
        convolution = _local_convolution_size(layer, shards.attention)
        gate_and_output = 2 * (_known(layer.heads) // shards.attention) * _known(layer.head_size)
        yield "recurrent", layer.layers * hidden * (convolution + gate_and_output)
    if dense := shape.dense:
        yield "dense", dense.layers * shape.mlp_matrices * hidden * _known(dense.width) // shards.dense
    if experts := shape.experts:
        matrices = experts.layers * shape.mlp_matrices
        local_experts = math.ceil((_known(experts.count) + redundant_experts) / shards.expert_parallel)
        matrix_size = _known(experts.input_size) * _known(experts.width)
        yield "experts", matrices * local_experts * matrix_size // shards.expert_tensor
        yield "shared", matrices * hidden * _known(experts.shared_width) // shards.shared
        yield None, experts.layers * hidden * _known(experts.count)  # the routers


def weight_bytes(shape: ServingShape, loaded: WeightFormat | None, shards: ShardCounts, redundant_experts: int) -> int:
    """`loaded` is the quantisation on the GPU: the checkpoint's, or one that the engine applies as it loads."""

    def bits(part: Part | None) -> float:
        if loaded is None or part not in loaded.parts:
            return _UNQUANTIZED_BITS
        return loaded.expert_bits if part == "experts" else loaded.bits

    return round(sum(bits(part) * count for part, count in local_parameters(shape, shards, redundant_experts)) / 8)


@dataclass(frozen=True)
class KVCache:
    """What a request takes on one GPU, recurrent state included."""

    per_token: int = 0
    """Bytes for each token, in the layers that keep every token."""
    per_window_token: int = 0
    """Bytes for each of the last `window` tokens, in the sliding-window layers."""
    window: int = 0
    state: int = 0
    """Bytes of recurrent state."""

    @property
    def per_request(self) -> int:
        """The bytes that do not grow once a request is longer than the window."""
        return self.per_window_token * self.window + self.state

    def request_bytes(self, tokens: int) -> int:
        return self.per_token * tokens + self.per_window_token * min(tokens, self.window) + self.state


def _fp8_with_scales(size: int) -> int:
    return size + _FP32_BYTES * math.ceil(size / _FP8_BLOCK)


def _index_entry(indexer: Indexer | None) -> int:
    return 0 if indexer is None else _fp8_with_scales(indexer.head_size)


def _state_bytes(layer: Recurrent | None, shards: int) -> int:
    if layer is None:
        return 0
    convolution = max(0, _known(layer.kernel) - 1) * _local_convolution_size(layer, shards)
    state = _known(layer.heads) // shards * _known(layer.head_size) * _known(layer.state_size)
    return layer.layers * (2 * convolution + layer.state_element_bytes * state)


def kv_cache_of(shape: ServingShape, shards: int, dtype: CacheDType) -> KVCache:
    """`shards` is the tensor-parallel size. An entry is what one layer stores for one token."""
    element_bytes = 1 if dtype == "fp8" else 2
    state = _state_bytes(shape.recurrent, shards)
    match attention := shape.attention:
        case None:
            return KVCache(state=state)
        case GroupedAttention():
            entry = element_bytes * _local_kv_size(attention, shards)
            full_layers = max(0, attention.layers - attention.window_layers)
            return KVCache(entry * full_layers, entry * attention.window_layers, attention.window, state)
        case LatentAttention():
            entry = element_bytes * (attention.kv_rank + _known(attention.rope_size))
            if dtype == "fp8" and attention.indexer is not None:  # the sparse kernels keep positions in bf16
                entry = _fp8_with_scales(attention.kv_rank) + 2 * _known(attention.rope_size)
            return KVCache(attention.layers * (entry + _index_entry(attention.indexer)), state=state)
        case CompressedAttention(tokens_per_entry=ratios):
            entry = element_bytes * _known(attention.head_size)
            with_index = entry + _index_entry(attention.indexer)
            # Only the least compressed layers have an indexer.
            per_token = sum((with_index if ratio == min(ratios) else entry) / ratio for ratio in ratios)
            return KVCache(math.ceil(per_token), entry * attention.layers, attention.window, state)
        case _:
            assert_never(attention)
