"""Runs the kernels that mix positions under context parallelism: each rank takes some heads, over the whole row.

Each function takes the exchange, the kernel, and then that kernel's own arguments.
"""

from collections.abc import Callable
from typing import Any

import torch

from shardplan.runtime.compat.hybrid_layers import Function
from shardplan.schemas.plan.context import HeadSplit
from shardplan.training.kernels.attention_formula import AttentionTerms
from shardplan.training.kernels.shared_prompts import RowExchange

Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, AttentionTerms], torch.Tensor]


def attention(
    exchange: RowExchange,
    kernel: Attend,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    terms: AttentionTerms,
) -> torch.Tensor:
    """From (1, heads, tokens, head_dim) to (1, tokens, heads, head_dim)."""
    split = HeadSplit(query.shape[1], key.shape[1], exchange.ranks)
    queries, keys = split.query_order(), split.key_order()

    def to_heads(share: torch.Tensor, order: list[int]) -> torch.Tensor:
        return exchange.to_heads(share[0].transpose(0, 1), order).transpose(0, 1)[None]

    if terms.sinks is not None:
        terms = terms._replace(sinks=exchange.own_heads(terms.sinks, queries))
    output = kernel(to_heads(query, queries), to_heads(key, keys), to_heads(value, keys), terms)
    return exchange.to_tokens(output[0], split.heads)[None]


def convolution(
    exchange: RowExchange,
    kernel: Function,
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    *others: Any,
    **options: Any,
) -> torch.Tensor:
    """`hidden` is (1, channels, tokens). Each channel is convolved on its own, and so counts as a head."""
    channels = hidden.shape[1]
    order = HeadSplit(channels, channels, exchange.ranks).query_order()
    whole = exchange.to_heads(hidden[0].T, order).T[None]
    own_bias = None if bias is None else exchange.own_heads(bias, order)
    output = kernel(whole, exchange.own_heads(weight, order), own_bias, *others, **options)
    return exchange.to_tokens(output[0].T, channels).T[None]


def delta_rule(
    exchange: RowExchange,
    kernel: Function,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Every tensor starts with (1, tokens, heads)."""
    split = HeadSplit(value.shape[2], key.shape[2], exchange.ranks)
    by_key = (exchange.to_heads(each[0], split.key_order())[None] for each in (query, key))
    by_value = (exchange.to_heads(each[0], split.query_order())[None] for each in (value, g, beta))
    output = kernel(*by_key, *by_value, **options)[0]
    return exchange.to_tokens(output[0], split.heads)[None], None


def mamba2_scan(
    exchange: RowExchange,
    kernel: Function,
    hidden: torch.Tensor,
    dt: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    C: torch.Tensor,
    **options: Any,
) -> torch.Tensor:
    """Groups of heads share `B` and `C`, as query heads share a key."""
    split = HeadSplit(hidden.shape[2], B.shape[2], exchange.ranks)
    heads = split.query_order()
    hidden, dt = (exchange.to_heads(each[0], heads)[None] for each in (hidden, dt))
    B, C = (exchange.to_heads(each[0], split.key_order())[None] for each in (B, C))
    for name in ("D", "dt_bias"):
        if options.get(name) is not None:
            options[name] = exchange.own_heads(options[name], heads)
    output = kernel(hidden, dt, exchange.own_heads(A, heads), B, C, **options)
    return exchange.to_tokens(output[0], split.heads)[None]
