"""The matrices that one GPU holds. Only for shapes with no unknown size."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, assert_never

from shardplan.compiler.serving.shard_counts import ShardCounts
from shardplan.compiler.serving.stages import ServingStage
from shardplan.schemas.serving.shape import (
    CompressedAttention,
    ExpertSizes,
    GroupedAttention,
    LatentAttention,
    Projection,
    Recurrent,
    ServingShape,
    WindowHeads,
)

# "plain" is any other matrix that is never quantised.
MatrixRole = Literal[Projection, "embedding", "tower", "router", "plain"]


@dataclass(frozen=True)
class LocalMatrices:
    """Equal matrices, at the size of one GPU's shard."""

    role: MatrixRole
    count: int
    inputs: int
    outputs: int
    fused: int = 1
    """How many projections share the matrix, each with its own pair in a LoRA slot."""
    sharded: Literal["inputs", "outputs"] | None = None

    @property
    def parameters(self) -> int:
        return self.count * self.inputs * self.outputs


def known(size: int | None) -> int:
    """Narrows the type. No size is None here, because a shape with an unknown size gets no estimate."""
    return size or 0


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def head_groups(attention: GroupedAttention, stage: ServingStage) -> list[tuple[GroupedAttention | WindowHeads, int]]:
    """The sizes and the number of the full layers, and then of the windowed ones."""
    return [(attention, stage.full), (attention.window_heads or attention, stage.window)]


def local_kv_size(heads: GroupedAttention | WindowHeads, shards: int) -> int:
    return max(1, known(heads.kv_heads) // shards) * (known(heads.head_size) + known(heads.value_size))


def local_convolution_size(layer: Recurrent, shards: int) -> int:
    groups = max(1, known(layer.groups) // shards)
    return known(layer.heads) // shards * known(layer.head_size) + 2 * groups * known(layer.state_size)


def _grouped(attention: GroupedAttention, hidden: int, shards: int, stage: ServingStage) -> Iterator[LocalMatrices]:
    for sizes, layers in head_groups(attention, stage):
        heads = known(sizes.heads) // shards
        queries = heads * known(sizes.head_size) * (2 if attention.has_output_gate else 1)
        yield LocalMatrices("attention", layers, hidden, queries + local_kv_size(sizes, shards), 3, "outputs")
        yield LocalMatrices("attention_output", layers, heads * known(sizes.value_size), hidden, sharded="inputs")
    if indexer := attention.indexer:  # its queries, and its one key
        yield LocalMatrices(
            "attention", stage.indexed, hidden, (max(1, indexer.heads // shards) + 1) * indexer.head_size
        )


def _latent(attention: LatentAttention, hidden: int, shards: int, stage: ServingStage) -> Iterator[LocalMatrices]:
    heads, layers = known(attention.heads) // shards, stage.attention
    nope, rope, value = map(known, (attention.nope_size, attention.rope_size, attention.value_size))
    query_input = attention.query_rank or hidden
    latents = known(attention.query_rank) + attention.kv_rank + rope
    yield LocalMatrices("attention", layers, hidden, latents, 2 if attention.query_rank else 1)
    yield LocalMatrices("attention", layers, query_input, heads * (nope + rope), sharded="outputs")
    yield LocalMatrices("attention", layers, attention.kv_rank, heads * (nope + value), sharded="outputs")
    yield LocalMatrices("attention_output", layers, heads * value, hidden, sharded="inputs")
    if indexer := attention.indexer:
        yield LocalMatrices("attention", stage.indexed, query_input, indexer.heads * indexer.head_size)
        yield LocalMatrices("attention", stage.indexed, hidden, indexer.head_size)
        yield LocalMatrices("plain", stage.indexed, hidden, indexer.heads)


def compressors(attention: CompressedAttention, stage: ServingStage) -> Iterator[tuple[int, bool]]:
    """For each compressed layer: how many values and gates it computes for a token, and whether it has an indexer.

    The least compressed layers have the indexer, and their windows overlap, which doubles both.
    """
    least = min(attention.tokens_per_entry, default=0)
    index_size = attention.indexer.head_size if attention.indexer else 0
    for ratio in stage.tokens_per_entry:
        size = known(attention.head_size)
        yield (4 * (size + index_size), True) if ratio == least else (2 * size, False)


def _compressed(
    attention: CompressedAttention, hidden: int, shards: int, stage: ServingStage
) -> Iterator[LocalMatrices]:
    size, query_rank, rank = map(known, (attention.head_size, attention.query_rank, attention.output_rank))
    queries, layers = known(attention.heads) // shards * size, stage.attention
    yield LocalMatrices("attention", layers, hidden, query_rank + size, 2)
    yield LocalMatrices("attention", layers, query_rank, queries, sharded="outputs")
    yield LocalMatrices("attention_output", layers, queries, rank)
    yield LocalMatrices("attention_output", layers, attention.output_groups // shards * rank, hidden, sharded="inputs")
    found = list(compressors(attention, stage))
    yield LocalMatrices("plain", 1, hidden, sum(outputs for outputs, _ in found))
    if indexer := attention.indexer:
        indexed = sum(has_indexer for _, has_indexer in found)
        yield LocalMatrices("attention", indexed, query_rank, indexer.heads * indexer.head_size)


def _attention(shape: ServingShape, shards: int, stage: ServingStage) -> Iterator[LocalMatrices]:
    hidden = known(shape.hidden_size)
    match attention := shape.attention:
        case None:
            return
        case GroupedAttention():
            yield from _grouped(attention, hidden, shards, stage)
        case LatentAttention():
            yield from _latent(attention, hidden, shards, stage)
        case CompressedAttention():
            yield from _compressed(attention, hidden, shards, stage)
        case _:
            assert_never(attention)


def _mlp(shape: ServingShape, role: MatrixRole, count: int, size: int, width: int) -> Iterator[LocalMatrices]:
    if width:
        first = shape.mlp_matrices - 1  # the gate and the up projection
        yield LocalMatrices(role, count, size, first * width, first, "outputs")
        yield LocalMatrices(role, count, width, size, sharded="inputs")


def _experts(shape: ServingShape, experts: ExpertSizes, shards: ShardCounts, layers: int) -> Iterator[LocalMatrices]:
    hidden, size = known(shape.hidden_size), known(experts.input_size)
    local_experts = math.ceil((known(experts.count) + shards.redundant_experts) / shards.expert_parallel)
    width = known(experts.width) // shards.expert_tensor
    stored = shape.quantization.storage("experts") if shape.quantization else None
    if stored and "mxfp4" in stored.name:
        width = round_up(width, shards.mxfp4_tile)
    yield from _mlp(shape, "experts", layers * local_experts, size, width)
    yield from _mlp(shape, "shared", layers, hidden, known(experts.shared_width) // shards.shared)
    yield LocalMatrices("router", layers, hidden, known(experts.count))
    if size != hidden:  # into the experts' latent space, and back
        yield LocalMatrices("plain", 2 * layers, hidden, size)


def local_matrices(shape: ServingShape, shards: ShardCounts, stage: ServingStage) -> Iterator[LocalMatrices]:
    """On the GPU of the stage that has the most experts."""
    hidden = known(shape.hidden_size)
    vocabulary = math.ceil(known(shape.vocab_size) / shards.attention)
    if stage.is_first and not (shape.tied_embeddings and stage.is_last):
        yield LocalMatrices("embedding", 1, vocabulary, hidden)
    if stage.is_last:
        yield LocalMatrices("head", 1, hidden, vocabulary)
    if shards.tower:
        yield LocalMatrices("tower", 1, 1, shape.tower_parameters // shards.tower)
    yield from _attention(shape, shards.attention, stage)
    if layer := shape.recurrent:
        heads = known(layer.heads) // shards.attention
        inner = heads * known(layer.head_size)
        outputs = local_convolution_size(layer, shards.attention) + inner + heads  # with the gate and the step sizes
        yield LocalMatrices("recurrent", stage.recurrent, hidden, outputs, 5, "outputs")
        yield LocalMatrices("recurrent_output", stage.recurrent, inner, hidden, sharded="inputs")
    if dense := shape.dense:
        yield from _mlp(shape, "dense", stage.dense, hidden, known(dense.width) // shards.dense)
    if experts := shape.experts:
        yield from _experts(shape, experts, shards, stage.experts)
