"""`scaled_dot_product_attention` with CUDA's choice of backend. Every backend then computes the same formula."""

from contextlib import contextmanager

import torch
from torch.backends import cuda

from tests.emulated.gpu import cards
from tests.emulated.gpu.cards import require
from tests.emulated.gpu.flash import WIDEST_HEAD
from tests.emulated.gpu.operators import register

_HALVES = (torch.float16, torch.bfloat16)
_recordings = []


@contextmanager
def recorded_backends():
    """Yields a set, which gets the name of each backend that is chosen."""
    _recordings.append(set())
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


def _usable_backends(query, key, value, mask):
    """In order of preference. As before torch 2.14, which is stricter, `efficient` takes no grouped heads."""
    capability, widths = cards.current().capability, (query.shape[-1], value.shape[-1])
    is_dense = all(each.ndim == 4 and each.stride(-1) == 1 and each.shape[2] > 0 for each in (query, key, value))
    is_dense = is_dense and (mask is None or mask.stride(-1) == 1)
    is_fast = is_dense and capability >= (8, 0) and query.dtype in _HALVES and max(widths) <= WIDEST_HEAD
    has_dtype = query.dtype in (torch.float32, torch.float16) or (query.dtype in _HALVES and capability >= (8, 0))
    is_aligned = all(width * query.element_size() % 16 == 0 for width in widths)
    is_efficient = is_dense and has_dtype and is_aligned and query.shape[1] == key.shape[1]
    usable = {
        "flash": cuda.flash_sdp_enabled() and is_fast and mask is None and widths[0] == widths[1],
        "efficient": cuda.mem_efficient_sdp_enabled() and is_efficient,
        "math": cuda.math_sdp_enabled(),
        "cudnn": cuda.cudnn_sdp_enabled() and is_fast and is_aligned and key.shape[2] > 1,
    }
    order = ["cudnn", *usable] if capability[0] in (9, 10) else usable
    return [name for name in order if usable[name]]


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    require(query.dtype == key.dtype == value.dtype, "Expected query, key, and value to have the same dtype")
    require(attn_mask is None or attn_mask.dtype in (torch.bool, torch.float32, query.dtype), "wrong dtype of mask")
    backends = _usable_backends(query, key, value, attn_mask)
    require(backends, "No available kernel. Aborting execution.")
    for recording in _recordings:
        recording.add(backends[0])
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -torch.inf)
    is_bias_wrong = backends[0] == "efficient" and attn_mask is not None and attn_mask.dtype != query.dtype
    require(not is_bias_wrong, "invalid dtype for bias - should match query's dtype")
    output, _ = torch.ops.aten._scaled_dot_product_attention_math(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )
    # The fused kernels store their output token by token, which decides what can be viewed.
    return output if backends[0] == "math" else output.transpose(1, 2).contiguous().transpose(1, 2)


def install():
    for key in ("AutogradCUDA", "CUDA"):
        register("aten::scaled_dot_product_attention", _attention, key)
