"""A hybrid model's own reference code, run on each packed example in turn.

After the code and the lengths, each function takes that code's own arguments.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from shardplan.runtime.compat.hybrid_layers import Function
from shardplan.schemas.arithmetic import ceil_div


def _examples(lengths: Sequence[int], *tensors: torch.Tensor) -> Iterator[tuple[torch.Tensor, ...]]:
    return zip(*(each.split(list(lengths), dim=1) for each in tensors), strict=True)


def _even_chunk(example: torch.Tensor, largest: int) -> int:
    """A scan pads its input to whole chunks, which would multiply the time and memory of short examples."""
    length = example.shape[1]
    return ceil_div(length, ceil_div(length, largest))


def convolution(
    reference: Function, lengths: Sequence[int], hidden: torch.Tensor, *weights: Any, **options: Any
) -> torch.Tensor:
    """`hidden` is (rows, channels, tokens)."""
    return torch.cat([reference(each, *weights, **options) for each in hidden.split(list(lengths), dim=2)], dim=2)


def delta_rule(
    reference: Function,
    lengths: Sequence[int],
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    chunk_size: int = 64,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Every tensor starts with (rows, tokens, heads)."""
    outputs = [
        reference(*example, chunk_size=_even_chunk(example[0], chunk_size), **options)[0]
        for example in _examples(lengths, query, key, value, g, beta)
    ]
    return torch.cat(outputs, dim=1), None


def mamba2_scan(
    reference: Function,
    lengths: Sequence[int],
    hidden: torch.Tensor,
    dt: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    C: torch.Tensor,
    chunk_size: int,
    **options: Any,
) -> torch.Tensor:
    """`A` has a number for each head. The other tensors start with (rows, tokens)."""
    outputs = [
        reference(x, step, A, b, c, chunk_size=_even_chunk(x, chunk_size), **options)
        for x, step, b, c in _examples(lengths, hidden, dt, B, C)
    ]
    return torch.cat(outputs, dim=1)
