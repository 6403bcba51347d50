"""Packed causal attention as bf16 matmuls on strips of queries. On a CPU, torch's own kernel is slower."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch

from shardplan.runtime.compat.torch import softmax_backward

# Enough rows for a fast matmul, and few enough that the scores stay in cache.
_ROWS = 128
# Up to this size, bf16 rounds a score by 1/16 at most. A strip with larger scores, as some models have, uses fp32.
_LARGEST_BF16_SCORE = 32


@dataclass(frozen=True)
class Strip:
    queries: slice
    keys: slice
    masks: tuple[tuple[slice, torch.Tensor], ...]
    """Added to the scores at the strip's two edges. Every query sees the keys between them."""


def _edges(lengths: Sequence[int]) -> list[int]:
    """The boundaries of the strips. Short examples share a strip, and long ones have several."""
    edges = [0]
    for start, stop in pairwise(accumulate(lengths, initial=0)):
        if stop - edges[-1] > _ROWS:
            first = start if start > edges[-1] else start + _ROWS
            edges += range(first, stop, _ROWS)
    return [*edges, sum(lengths)]


def split_into_strips(lengths: Sequence[int], window: int | None) -> list[Strip]:
    starts = accumulate(lengths, initial=0)
    # For each query, the first key that it sees.
    earliest = [
        start + max(place + 1 - (window or length), 0)
        for start, length in zip(starts, lengths, strict=False)
        for place in range(length)
    ]
    strips = []
    for start, stop in pairwise(_edges(lengths)):
        first = earliest[start]
        queries = torch.arange(start, stop)[:, None, None]
        lowest = torch.tensor(earliest[start:stop])[:, None, None]
        masks = []
        for left, right in ((first, min(earliest[stop - 1], start)), (start, stop)):
            if left < right:
                keys = torch.arange(left, right)
                mask = torch.where((keys < lowest) | (keys > queries), -torch.inf, 0).bfloat16()
                masks.append((slice(left - first, right - first), mask))
        strips.append(Strip(slice(start, stop), slice(first, stop), tuple(masks)))
    return strips


def _scaled_product(left: torch.Tensor, right: torch.Tensor, scale: float) -> torch.Tensor:
    return torch.baddbmm(left.new_empty(()), left, right, beta=0, alpha=scale)


def _scores(queries: torch.Tensor, keys: torch.Tensor, strip: Strip, scale: float, dtype: torch.dtype) -> torch.Tensor:
    scores = _scaled_product(queries.flatten(1, 2).to(dtype), keys.mT.to(dtype), scale)
    for edge, mask in strip.masks:
        scores.unflatten(1, queries.shape[1:3])[..., edge].add_(mask)
    return scores


def _by_key_head(tensor: torch.Tensor, key_heads: int) -> torch.Tensor:
    """From (1, tokens, heads, width) to (key heads, tokens, heads that share one, width)."""
    return torch.unflatten(tensor[0], 1, (key_heads, -1)).transpose(0, 1)


class _StripAttention(torch.autograd.Function):
    """The backward pass computes each strip's scores again, so memory grows with the tokens and not their square."""

    @staticmethod
    def forward(
        ctx: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, strips: list[Strip], scale: float
    ) -> torch.Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.strips = []
        ctx.scale = scale
        output = value.new_empty(*query.shape[:-1], value.shape[-1])
        queries, outputs = (_by_key_head(each, len(key)) for each in (query, output))
        for strip in strips:
            scores_in = partial(_scores, queries[:, strip.queries], key[:, strip.keys], strip, scale)
            if (scores := scores_in(key.dtype)).amax(dim=-1).abs().max().item() > _LARGEST_BF16_SCORE:
                scores = scores_in(torch.float32)
            ctx.strips.append((strip, scores.dtype))
            probabilities = scores.softmax(dim=-1).to(value.dtype)
            outputs[:, strip.queries] = (probabilities @ value[:, strip.keys]).unflatten(1, (-1, outputs.shape[2]))
        return output

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value = ctx.saved_tensors
        grad_query = torch.empty_like(query)
        grad_key, grad_value = (torch.zeros(each.shape, dtype=torch.float32) for each in (key, value))
        queries, grad_outputs, grad_queries = (_by_key_head(each, len(key)) for each in (query, upstream, grad_query))
        for strip, dtype in ctx.strips:
            strip_queries, keys = queries[:, strip.queries].contiguous(), key[:, strip.keys]
            probabilities = _scores(strip_queries, keys, strip, ctx.scale, dtype).softmax(dim=-1).to(value.dtype)
            grad_output = grad_outputs[:, strip.queries].flatten(1, 2)
            grad_value[:, strip.keys].add_(probabilities.mT @ grad_output)
            grad_scores = softmax_backward(grad_output @ value[:, strip.keys].mT, probabilities)
            grad_queries[:, strip.queries] = _scaled_product(grad_scores, keys, ctx.scale).view_as(strip_queries)
            grad_key[:, strip.keys].add_(grad_scores.mT @ strip_queries.flatten(1, 2), alpha=ctx.scale)
        return grad_query, grad_key, grad_value, None, None


def strip_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, strips: list[Strip], scale: float | None
) -> torch.Tensor:
    """From (1, heads, tokens, width) to (1, tokens, heads, width)."""
    output: torch.Tensor = _StripAttention.apply(  # type: ignore[no-untyped-call]
        query.transpose(1, 2), key[0], value[0], strips, scale or query.shape[-1] ** -0.5
    )
    return output
