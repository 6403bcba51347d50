"""FlashAttention over examples that lie end to end, below torch's own `varlen_attn`."""

import sys
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import torch

from tests.emulated.gpu import cards
from tests.emulated.gpu.cards import require

WIDEST_HEAD = 256


def _require_inputs(query, key, value, starts, key_starts, longest):
    tensors = (query, key, value)
    require(cards.current().capability >= (8, 0), "FlashAttention only supports Ampere GPUs or newer")
    require(query.dtype in (torch.bfloat16, torch.float16), "FlashAttention only supports fp16 and bf16")
    require(query.dtype == key.dtype == value.dtype, "query, key and value must have the same dtype")
    require(all(each.ndim == 3 and each.stride(-1) == 1 for each in tensors), "the last dimension must be contiguous")
    require(key.shape == value.shape and query.shape[-1] == key.shape[-1], "keys and values must be as wide as queries")
    require(query.shape[-1] % 8 == 0 and query.shape[-1] <= WIDEST_HEAD, "heads must be a multiple of 8, up to 256")
    require(query.shape[1] % key.shape[1] == 0, "the key heads must divide the query heads")
    require(starts.dtype == torch.int32 and starts.is_contiguous(), "cu_seqlens must be contiguous int32")
    require(torch.equal(starts, key_starts), "only self-attention is emulated")
    # The real kernel checks neither of these, and leaves rows unwritten.
    require(starts[0] == 0 and starts[-1] == len(query) == len(key), "cu_seqlens does not cover the tokens")
    require(starts.diff().max() <= longest, "an example is longer than max_seqlen")


def _by_head(tensor, heads):
    return tensor.float().repeat_interleave(heads // tensor.shape[1], dim=1).transpose(0, 1)


def _scores(query, key, is_causal, scale, left, right):
    """Of one example, by head. A side of the window that is None or negative has no limit."""
    seen = torch.ones(query.shape[1], key.shape[1], dtype=torch.bool)
    if left is not None and left >= 0:
        seen = seen.triu(-left)
    if is_causal or (right is not None and right >= 0):
        seen = seen.tril(0 if is_causal else right)
    return (query @ key.mT * scale).masked_fill(~seen, -torch.inf)


def _examples(starts):
    return [slice(*span) for span in pairwise(starts.tolist())]


def forward(
    query, key, value, starts, key_starts, longest, _longest_key, dropout, is_causal, _debug,
    *, scale=None, window_size_left=None, window_size_right=None,
):  # fmt: skip
    _require_inputs(query, key, value, starts, key_starts, longest)
    require(not dropout, "dropout is not emulated")
    tokens, heads, width = query.shape
    scale = width**-0.5 if scale is None else scale
    output, log_denominator = torch.empty_like(query), torch.empty(heads, tokens)
    for rows in _examples(starts):
        queries, keys, values = (_by_head(each[rows], heads) for each in (query, key, value))
        scores = _scores(queries, keys, is_causal, scale, window_size_left, window_size_right)
        output[rows] = (scores.softmax(-1) @ values).transpose(0, 1)
        log_denominator[:, rows] = scores.logsumexp(-1)
    return output, log_denominator, torch.zeros(2, dtype=torch.uint64), torch.empty(0), torch.empty(0)


def backward(
    upstream, query, key, value, output, log_denominator, starts, key_starts, longest, _longest_key, _dropout,
    is_causal, *_random_state, scale=None, window_size_left=None, window_size_right=None,
):  # fmt: skip
    """Like the real kernel, it relies on the output and the denominators that were saved."""
    _require_inputs(query, key, value, starts, key_starts, longest)
    require(upstream.dtype == output.dtype == query.dtype, "the output and its gradient must have the query's dtype")
    _, heads, width = query.shape
    scale = width**-0.5 if scale is None else scale
    gradients = [torch.empty_like(each) for each in (query, key, value)]
    for rows in _examples(starts):
        queries, keys, values, outputs, ups = (
            _by_head(each[rows], heads) for each in (query, key, value, output, upstream)
        )
        scores = _scores(queries, keys, is_causal, scale, window_size_left, window_size_right)
        weights = (scores - log_denominator[:, rows, None]).exp()
        slopes = weights * (ups @ values.mT - (ups * outputs).sum(-1, keepdim=True)) * scale
        for total, part in zip(gradients, (slopes @ keys, slopes.mT @ queries, weights.mT @ ups), strict=True):
            total[rows] = part.unflatten(0, (total.shape[1], -1)).sum(1).transpose(0, 1)
    return tuple(gradients)


KERNELS = {"aten::_flash_attention_forward": forward, "aten::_flash_attention_backward": backward}


@contextmanager
def third_version_installed():
    """FlashAttention 3's package can be found inside, and torch's own code activates it."""
    with patch.object(sys, "path", [*sys.path, str(Path(__file__).parent.parent / "flash3")]):
        try:
            yield
        finally:
            sys.modules.pop("flash_attn_interface", None)
