"""FlashAttention over examples that lie end to end. It compiles with its block, for any lengths."""

import inspect
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch.nn.attention import varlen

from shardplan.runtime.tensors import uploaded
from shardplan.training.kernels.attention_formula import AttentionTerms, aligned, widened

# torch 2.11 has no such argument, and passes grouped heads on to the kernel as they are.
_TAKES_ENABLE_GQA = "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters
_GROUPED_HEADS: dict[str, Any] = {"enable_gqa": True} if _TAKES_ENABLE_GQA else {}


class Bounds(NamedTuple):
    starts: torch.Tensor
    """Where each example starts, and then where the last one ends."""
    longest: torch.Tensor
    """Empty, with a row for each token of the longest example. A compiled block would be specialised to a number."""

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> "Bounds":
        starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
        # A size of 1 would be specialised too.
        return cls(uploaded(starts, device), torch.empty(max(*lengths, 2), 0, device=device))


def varlen_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, bounds: Bounds, terms: AttentionTerms
) -> torch.Tensor:
    """From (rows, heads, tokens, head_dim) to (rows, tokens, heads, head_dim)."""
    rows, _, length, value_dim = value.shape
    width = aligned(max(query.shape[-1], value_dim))
    query, key, value = (
        widened(each.transpose(1, 2).flatten(0, 1), width).contiguous() for each in (query, key, value)
    )
    starts, longest = bounds.starts, len(bounds.longest)
    window = (-1 if terms.window is None else terms.window - 1, 0)
    output = varlen.varlen_attn(
        query, key, value, starts, starts, longest, longest, scale=terms.scale, window_size=window, **_GROUPED_HEADS
    )
    assert isinstance(output, torch.Tensor)
    return (output if width == value_dim else output[..., :value_dim]).view(rows, length, -1, value_dim)
