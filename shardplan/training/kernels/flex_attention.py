"""Flex attention over examples that lie end to end, for what FlashAttention lacks: sinks, soft caps and wide heads."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import pad

from shardplan.runtime.compat.torch import compile_whole, reshape_without_view
from shardplan.runtime.tensors import uploaded
from shardplan.training.kernels.attention_formula import AttentionTerms, widened

_BLOCK = 128
# A single block would be compiled apart, so shorter rows are padded.
_FEWEST_TOKENS = _BLOCK + 1
_NARROWEST_HEAD = 16
_WIDEST_TUNED_HEAD = 256
# With torch's own tiles, a head of 512 needs more shared memory than an H100 has.
_SMALL_TILES: Any = {"fwd_BLOCK_M": 32, "fwd_BLOCK_N": 32, "fwd_num_stages": 1}


def _first_visible(lengths: Sequence[int], window: int | None) -> torch.Tensor:
    """For each token, the first that it sees. It sees all from there to itself."""
    sizes = torch.tensor([*lengths, max(_FEWEST_TOKENS - sum(lengths), 0)])
    first = (sizes.cumsum(0) - sizes).repeat_interleave(sizes)
    if window is not None:
        first = first.maximum(torch.arange(len(first)) - window + 1)
    return first.int()


def _listed(is_listed: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A table of blocks as flex attention takes it: how many each row has, and which."""
    table = is_listed[None, None].int()
    return table.sum(dim=-1).int(), table.argsort(dim=-1, descending=True, stable=True).int()


def block_mask(lengths: Sequence[int], window: int | None, device: torch.device) -> BlockMask:
    """Built from the examples' bounds, and never from a mask of every pair of tokens."""
    first = uploaded(_first_visible(lengths, window), device)
    tokens = len(first)
    starts = torch.arange(0, tokens, _BLOCK, device=device)
    lasts = (starts + _BLOCK - 1).clamp(max=tokens - 1)
    # Rows are blocks of queries, and columns are blocks of keys.
    is_any_seen = (starts <= starts[:, None]) & (lasts >= first[starts, None])
    is_all_seen = (starts < starts[:, None]) & (starts >= first[lasts, None])

    def sees(row: torch.Tensor, head: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return (key <= query) & (key >= first[query])

    partial_blocks, full_blocks = _listed(is_any_seen & ~is_all_seen), _listed(is_all_seen)
    return BlockMask.from_kv_blocks(*partial_blocks, *full_blocks, _BLOCK, sees, seq_lengths=(tokens, tokens))


def _scores_and_values(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: BlockMask, scale: float, soft_cap: float | None
) -> tuple[torch.Tensor, torch.Tensor]:
    def capped(score: torch.Tensor, row: object, head: object, query: object, key: object) -> torch.Tensor:
        assert soft_cap is not None
        return soft_cap * torch.tanh(score / soft_cap)

    output, statistics = flex_attention(
        query,
        key,
        value,
        score_mod=None if soft_cap is None else capped,
        block_mask=mask,
        scale=scale,
        enable_gqa=True,
        kernel_options=_SMALL_TILES if query.shape[-1] > _WIDEST_TUNED_HEAD else None,
        return_aux=AuxRequest(lse=True),
    )
    assert statistics.lse is not None
    return output, statistics.lse


@cache
def flex_kernel() -> Callable[..., tuple[torch.Tensor, torch.Tensor]]:
    """Returns the output, and the logarithm of each softmax's denominator. Uncompiled, it would store all scores."""
    return compile_whole(_scores_and_values)


def _as_one_row(tensor: torch.Tensor) -> torch.Tensor:
    """Always with the same order in memory, so that one compiled kernel serves every layer."""
    tokens = widened(tensor.transpose(1, 2).flatten(0, 1), _NARROWEST_HEAD)
    if len(tokens) < _FEWEST_TOKENS:
        tokens = pad(tokens, (0, 0, 0, 0, 0, _FEWEST_TOKENS - len(tokens)))
    # Compiled code also depends on the shape of the tensor that its input is a view of.
    return reshape_without_view(tokens.contiguous(), (1, *tokens.shape)).transpose(1, 2)


def flex(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: BlockMask, terms: AttentionTerms
) -> torch.Tensor:
    """From (rows, heads, tokens, head_dim) to (rows, tokens, heads, head_dim)."""
    rows, _, length, value_dim = value.shape
    inputs = map(_as_one_row, (query, key, value))
    output, log_denominator = flex_kernel()(*inputs, mask, terms.scale, terms.soft_cap)
    if terms.sinks is not None:
        # A sink only adds to the softmax's denominator.
        kept = torch.sigmoid(log_denominator - terms.sinks[:, None])
        output = output * kept[..., None].to(output.dtype)
    return output[0, :, : rows * length, :value_dim].transpose(0, 1).view(rows, length, -1, value_dim)
