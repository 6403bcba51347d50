"""Lets the sequences of a pair share their start. The layers see those tokens once, and attention sees each whole.

So every kernel runs as it does without sharing, and a shared token gets the sum of its copies' gradients.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch

from shardplan.runtime.tensors import uploaded


class RowExchange(Protocol):
    """Between the tokens that a rank's layers see and the whole row. Tensors are (tokens, heads, ...)."""

    ranks: int

    def own_heads(self, per_head: torch.Tensor, order: Sequence[int]) -> torch.Tensor: ...
    def to_heads(self, share: torch.Tensor, order: Sequence[int]) -> torch.Tensor: ...
    def to_tokens(self, whole: torch.Tensor, heads: int) -> torch.Tensor: ...


class Unsplit:
    """Without context parallelism, a rank has every token and head."""

    ranks = 1

    def own_heads(self, per_head: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
        return per_head

    def to_heads(self, share: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
        return share

    def to_tokens(self, whole: torch.Tensor, heads: int) -> torch.Tensor:
        return whole


class SharedTokens(NamedTuple):
    kept: torch.Tensor
    """For each token that the layers see, its first place in the whole row."""
    sources: torch.Tensor
    """For each token of the whole row, its place among the kept ones."""


class SharingExchange:
    def __init__(self, inner: RowExchange, shared: SharedTokens, device: torch.device) -> None:
        self._inner, self.ranks = inner, inner.ranks
        self._kept, self._sources = uploaded(shared.kept, device), uploaded(shared.sources, device)

    def own_heads(self, per_head: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
        return self._inner.own_heads(per_head, order)

    def to_heads(self, share: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
        return self._inner.to_heads(share, order).index_select(0, self._sources)

    def to_tokens(self, whole: torch.Tensor, heads: int) -> torch.Tensor:
        return self._inner.to_tokens(whole.index_select(0, self._kept), heads)
