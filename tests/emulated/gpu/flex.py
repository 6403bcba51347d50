"""Flex attention that visits only the blocks in its mask's tables, as the compiled kernel does.

torch's own reference, which does the arithmetic here, ignores the tables.
"""

import torch
from torch._C import DispatchKey
from torch._higher_order_ops.flex_attention import (
    flex_attention,
    flex_attention_backward,
    sdpa_dense,
    sdpa_dense_backward,
)
from torch.nn.attention.flex_attention import create_mask

from tests.emulated.gpu import cards, timeline
from tests.emulated.gpu.cards import require

# Places in `BlockMask.as_tuple()`. The backward pass has tables of its own for the keys and values.
_BY_QUERY, _BY_KEY, _BLOCK_SIZES = slice(2, 6), slice(6, 10), slice(-3, -1)
_NARROWEST_HEAD = 16


def _require_inputs(query, key, value):
    require(cards.current().capability >= (8, 0), "Triton has no flex attention for this GPU")
    require(query.dtype == key.dtype == value.dtype, "query, key and value must have the same dtype")
    require(min(query.shape[-1], value.shape[-1]) >= _NARROWEST_HEAD, "NYI: embedding dimension must be at least 16")


def _visits(counts, indices):
    """How often the kernel visits each block."""
    require(counts.dtype == indices.dtype == torch.int32, "a block table must be int32")
    is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    return torch.zeros_like(indices).scatter_add_(-1, indices.long(), is_listed.int())


def _seen(query, key, block_mask, buffers, tables):
    """For each row, head, query and key. The mask's function counts only in the partial blocks."""
    counts, indices, full_counts, full_indices = block_mask[tables]
    partial = _visits(counts, indices)
    full = torch.zeros_like(partial) if full_counts is None else _visits(full_counts, full_indices)
    require((partial + full).max() <= 1, "a block is listed twice")
    shape = (*query.shape[:3], key.shape[2])
    rows, columns = (
        torch.arange(length, device=query.device) // size
        for length, size in zip(shape[2:], block_mask[_BLOCK_SIZES], strict=True)
    )
    partial, full = ((each.mT if tables is _BY_KEY else each)[..., rows[:, None], columns] for each in (partial, full))
    allowed = create_mask(lambda row, head, at, to: block_mask[-1](row, head, at, to, *buffers), *shape, query.device)
    return full.bool() | (partial.bool() & allowed)


def _masked_by(seen, block_mask):
    return (*block_mask[:-1], lambda row, head, at, to: seen[row, head, at, to])


def forward(query, key, value, score_mod, block_mask, scale, options, score_buffers=(), mask_buffers=()):
    _require_inputs(query, key, value)
    mask = _masked_by(_seen(query, key, block_mask, mask_buffers, _BY_QUERY), block_mask)
    return sdpa_dense(query, key, value, score_mod, mask, scale, options, score_buffers)


def backward(*arguments):
    *first, block_mask, scale, options, score_buffers, mask_buffers = arguments
    by_query, by_key = (_seen(*first[:2], block_mask, mask_buffers, tables) for tables in (_BY_QUERY, _BY_KEY))

    def gradients(seen):
        return sdpa_dense_backward(*first, _masked_by(seen, block_mask), scale, options, score_buffers, ())

    for_queries = gradients(by_query)
    for_keys = for_queries if torch.equal(by_query, by_key) else gradients(by_key)
    return for_queries[0], *for_keys[1:]


def install():
    # The lambdas look the functions up at each call, so that a test can plant a fault.
    kernels = {
        flex_attention: lambda *arguments: forward(*arguments),
        flex_attention_backward: lambda *arguments: backward(*arguments),
    }
    for operator, kernel in kernels.items():
        operator.py_impl(DispatchKey.CUDA)(timeline.one_kernel()(kernel))
