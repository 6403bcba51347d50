"""Attention with one call for each example, from (rows, heads, tokens, head_dim) to (rows, tokens, heads, head_dim)."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from shardplan.runtime.compat.transformers import eager_attention_of, repeating_fp32_heads
from shardplan.training.kernels.attention_formula import AttentionTerms, aligned, repeated_heads, visible, widened

# Not cuDNN's, which builds a plan for each new length.
_FUSED_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


def sdpa(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, terms: AttentionTerms) -> torch.Tensor:
    length, window = query.shape[2], terms.window
    mask = visible(length, window, query.device) if window is not None and length > window else None
    return functional.scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask=mask,
        is_causal=mask is None,
        dropout_p=terms.dropout,
        scale=terms.scale,
        enable_gqa=query.shape[1] != key.shape[1],
    ).transpose(1, 2)


def efficient(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, terms: AttentionTerms) -> torch.Tensor:
    """SDPA on inputs that its memory-efficient kernel takes on any GPU, so that it never stores the scores."""
    heads, value_dim = query.shape[1], value.shape[-1]
    inputs = (repeated_heads(widened(each, aligned(each.shape[-1])), heads) for each in (query, key, value))
    query, key, value = (each if each.stride(-1) == 1 else each.contiguous() for each in inputs)
    with sdpa_kernel(_FUSED_BACKENDS) if query.is_cuda else nullcontext():
        output = sdpa(query, key, value, terms)
    return output if output.shape[-1] == value_dim else output[..., :value_dim]


def eager(
    module: nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: Any
) -> torch.Tensor:
    """The model's own formula."""
    seen = visible(query.shape[2], options.get("sliding_window"), query.device)
    mask = torch.zeros_like(seen, dtype=query.dtype).masked_fill(~seen, torch.finfo(query.dtype).min)
    return eager_attention_of(module)(module, query, key, value, mask[None, None], **options)[0]


@contextmanager
def steady_sdpa() -> Iterator[None]:
    """For a GPU, where SDPA makes its own choice of kernel: none that stalls at each new length or stores scores."""
    with sdpa_kernel([*_FUSED_BACKENDS, SDPBackend.MATH]), repeating_fp32_heads():
        yield
