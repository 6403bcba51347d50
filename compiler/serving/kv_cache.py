"""The bytes of KV cache on one GPU. Only for shapes with no unknown size."""

import math
from dataclasses import dataclass, replace
from typing import assert_never

from shardplan.compiler.serving.engine_rules import CacheLayout
from shardplan.compiler.serving.matrices import (
    compressors,
    head_groups,
    known,
    local_convolution_size,
    local_kv_size,
    round_up,
)
from shardplan.compiler.serving.stages import ServingStage, whole_model
from shardplan.schemas.serving import CacheDType
from shardplan.schemas.serving.shape import (
    CompressedAttention,
    GroupedAttention,
    Indexer,
    LatentAttention,
    Recurrent,
    ServingShape,
)

_FP8_BLOCK = 128
_FP32_BYTES = 4
# In FP8, a compressed entry keeps its 64 positional values in 16 bits, and has 8 bytes of scales.
_COMPRESSED_FP8_EXTRA = 64 + 8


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
    per_batch_token: int = 0
    """Bytes for each token of the running batches, in the layers that free it afterwards."""
    batch_tokens: int = 0
    """The most tokens in the running batches. All requests share them."""

    def settled_bytes(self, tokens: int) -> int:
        """What a request of this length keeps between its steps."""
        return self.per_token * tokens + self.per_window_token * min(tokens, self.window) + self.state

    def request_bytes(self, tokens: int) -> int:
        """The most that it takes, which is while its prompt fills the batches."""
        in_window = min(max(0, tokens - self.window), self.batch_tokens)
        return (
            self.settled_bytes(tokens)
            + self.per_window_token * in_window
            + self.per_batch_token * min(tokens, self.batch_tokens)
        )

    def per_request(self, longest: int | None) -> int:
        """The most bytes that do not grow with the request's length."""
        tokens = longest or self.window + self.batch_tokens
        return self.request_bytes(tokens) - self.per_token * tokens

    def requests_in(self, room: int, tokens: int) -> int:
        settled = self.settled_bytes(tokens)
        return max(0, room - (self.request_bytes(tokens) - settled)) // max(1, settled)


def _fp8_with_scales(size: int) -> int:
    return size + _FP32_BYTES * math.ceil(size / _FP8_BLOCK)


def _index_entry(indexer: Indexer | None) -> int:
    return 0 if indexer is None else _fp8_with_scales(indexer.head_size)


def _compressed_cache(attention: CompressedAttention, is_fp8: bool, stage: ServingStage) -> KVCache:
    size = known(attention.head_size)
    entry = size + _COMPRESSED_FP8_EXTRA if is_fp8 else 2 * size
    layers = list(zip(stage.tokens_per_entry, compressors(attention, stage), strict=True))
    per_token = sum((entry + has_index * _index_entry(attention.indexer)) / ratio for ratio, (_, has_index) in layers)
    uncompressed = _FP32_BYTES * sum(outputs for _, (outputs, _) in layers)
    return KVCache(math.ceil(per_token), entry * stage.attention, attention.window, per_batch_token=uncompressed)


def _attention_cache(shape: ServingShape, shards: int, is_fp8: bool, stage: ServingStage) -> KVCache:
    """An entry is what one layer stores for one token."""
    element_bytes = 1 if is_fp8 else 2
    match attention := shape.attention:
        case None:
            return KVCache()
        case GroupedAttention():
            full, windowed = (
                layers * element_bytes * local_kv_size(sizes, shards) for sizes, layers in head_groups(attention, stage)
            )
            index = stage.indexed * 2 * attention.indexer.head_size if attention.indexer else 0
            return KVCache(full + index, windowed, attention.window)
        case LatentAttention():
            entry = element_bytes * (attention.kv_rank + known(attention.rope_size))
            if is_fp8 and attention.indexer is not None:  # the sparse kernels keep positions in bf16
                entry = _fp8_with_scales(attention.kv_rank) + 2 * known(attention.rope_size)
            return KVCache(stage.attention * entry + stage.indexed * _index_entry(attention.indexer))
        case CompressedAttention():
            return _compressed_cache(attention, is_fp8, stage)
        case _:
            assert_never(attention)


def _state_bytes(layer: Recurrent, shards: int, layout: CacheLayout, attention_entry: int) -> int:
    """Of one layer. `attention_entry` is the bytes of one token in one attention layer."""
    convolution = max(0, known(layer.kernel) - 1) * local_convolution_size(layer, shards)
    state = known(layer.heads) // shards * known(layer.head_size) * known(layer.state_size)
    size = 2 * convolution + (layout.state_element_bytes or layer.state_element_bytes) * state
    if layout.pads_state and attention_entry:
        size = round_up(size, layout.block_tokens * attention_entry)
    return layout.state_copies * size


def kv_cache_of(
    shape: ServingShape,
    shards: int,
    dtype: CacheDType,
    layout: CacheLayout | None = None,
    stage: ServingStage | None = None,
) -> KVCache:
    """`shards` is the tensor-parallel size. Without a `layout`, only what the model itself needs is counted."""
    layout, whole = layout or CacheLayout(), whole_model(shape)
    stage = stage or whole
    cache = _attention_cache(shape, shards, dtype == "fp8", stage)
    state = 0
    if shape.recurrent:
        entry = _attention_cache(shape, shards, dtype == "fp8", whole).per_token // max(1, whole.full)
        state = stage.recurrent * _state_bytes(shape.recurrent, shards, layout, entry)
    # A window that starts inside a block holds that block too.
    window = cache.window + layout.block_tokens - 1 if cache.window else 0
    return replace(cache, window=window, state=state, batch_tokens=layout.batch_tokens)
