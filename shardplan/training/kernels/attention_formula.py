"""Causal attention as a plain formula, which the kernels are held against, and what they all share."""

from typing import Any, NamedTuple

import torch
from torch.nn.functional import dropout, pad

from shardplan.schemas.graph.probe import AttentionTerm

TERMS_BY_ARGUMENT: dict[str, AttentionTerm] = {"softcap": "soft_cap", "s_aux": "sinks"}
"""By their names in transformers' interface for attention functions."""


class AttentionTerms(NamedTuple):
    scale: float
    window: int | None = None
    soft_cap: float | None = None
    sinks: torch.Tensor | None = None
    """For each head, a score that takes a share of the softmax and has no value."""
    dropout: float = 0.0

    @classmethod
    def of(cls, query: torch.Tensor, options: dict[str, Any]) -> "AttentionTerms":
        """From the keyword arguments that a model gives its attention function."""
        scale = options.get("scaling")
        return cls(
            scale=query.shape[-1] ** -0.5 if scale is None else scale,
            window=options.get("sliding_window"),
            soft_cap=options.get("softcap"),
            sinks=options.get("s_aux"),
            dropout=options.get("dropout", 0.0),
        )


def visible(length: int, window: int | None, device: torch.device) -> torch.Tensor:
    """For each query, the keys that it sees."""
    causal = torch.ones(length, length, dtype=torch.bool, device=device).tril()
    return causal if window is None else causal.triu(1 - window)


def repeated_heads(tensor: torch.Tensor, heads: int) -> torch.Tensor:
    """Gives each query head its own copy of its keys or values."""
    return tensor[:, :, None].expand(-1, -1, heads // tensor.shape[1], -1, -1).flatten(1, 2)


def widened(tensor: torch.Tensor, width: int) -> torch.Tensor:
    """Pads each head with zeros, which change no score."""
    return tensor if tensor.shape[-1] >= width else pad(tensor, (0, width - tensor.shape[-1]))


def aligned(width: int) -> int:
    """The narrowest head that a fused kernel takes in place of one of that width."""
    return (width + 7) // 8 * 8


def attention_formula(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, terms: AttentionTerms
) -> torch.Tensor:
    """For one example a row, from (rows, heads, tokens, head_dim) to (rows, tokens, heads, head_dim)."""
    heads, length = query.shape[1:3]
    scores = query @ repeated_heads(key, heads).mT * terms.scale
    if terms.soft_cap is not None:
        scores = terms.soft_cap * torch.tanh(scores / terms.soft_cap)
    scores = scores.masked_fill(~visible(length, terms.window, query.device), -torch.inf)
    if terms.sinks is not None:
        scores = torch.cat([scores, terms.sinks.view(-1, 1, 1).expand(*scores.shape[:-1], 1)], dim=-1)
    weights = dropout(scores.softmax(dim=-1)[..., :length], terms.dropout).to(value.dtype)
    return (weights @ repeated_heads(value, heads)).transpose(1, 2)
