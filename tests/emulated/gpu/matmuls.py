"""The matmuls whose CUDA kernels have rules, or arguments, that the CPU's lack."""

import torch

from tests.emulated.gpu import cards, timeline
from tests.emulated.gpu.cards import require

_ALIGNED_BYTES = 16
_MOST_GROUPS = 1023
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def grouped(left, right, ends=None, bias=None, out_dtype=None):
    """The CPU's kernel has the same rules for strides."""
    require(cards.current().capability >= (8, 0), "grouped_mm needs compute capability 8.0")
    offsets = (each.storage_offset() * each.element_size() for each in (left, right))
    require(all(offset % _ALIGNED_BYTES == 0 for offset in offsets), "expected data_ptr to be aligned to 16 bytes")
    if ends is None:
        return torch._grouped_mm(left, right, None, bias, out_dtype)
    if left.dtype == torch.bfloat16 and cards.current().capability[0] in (9, 10):
        require(len(ends) <= _MOST_GROUPS, "Can't process more than 1024 groups")
        # Where the groups split the summed dimension, and that is the contiguous one, each must start aligned.
        if left.ndim == right.ndim == 2 and not (left.stride(0) == 1 and right.stride(1) == 1):
            require((ends[:-1] * left.element_size() % _ALIGNED_BYTES == 0).all(), "a group's size is not aligned")
    else:
        timeline.wait("grouped_mm, which loops over the groups here")
    product = torch._grouped_mm(left, right, ends, bias, out_dtype)
    if left.ndim == 2 and right.ndim == 3:
        product[ends[-1] :] = torch.nan  # no group writes these rows
    return product


def scaled(left, right, left_scale, right_scale, bias=None, _result_scale=None, out_dtype=None, _fast=False):
    require(cards.current().capability >= (8, 9), "torch._scaled_mm needs compute capability 8.9")
    require(left.dtype in _FP8 and right.dtype in _FP8, "both matrices must be float8")
    require(torch.float8_e4m3fn in (left.dtype, right.dtype), "two float8_e5m2 matrices cannot be multiplied")
    require(left.ndim == right.ndim == 2 and left.shape[1] == right.shape[0], "the shapes cannot be multiplied")
    require(all(size % 16 == 0 for size in right.shape), f"mat2 shape {tuple(right.shape)} must be divisible by 16")
    require(left.stride(1) == 1 and right.stride(0) == 1, "only a row-major by a column-major matrix is supported")
    require(left_scale.dtype == right_scale.dtype == torch.float32, "the scales must be float32")
    if (left_scale.numel(), right_scale.numel()) != (1, 1):
        shapes = (left.shape[0], 1), (1, right.shape[1])
        require((left_scale.shape, right_scale.shape) == shapes, f"row-wise scales must have the shapes {shapes}")
        require(left_scale.is_contiguous() and right_scale.is_contiguous(), "row-wise scales must be contiguous")
        require(right.dtype == torch.float8_e4m3fn, "row-wise scaling needs mat2 in float8_e4m3fn")
        require(out_dtype in (torch.bfloat16, torch.float16), "row-wise scaling gives only bf16 and fp16")
    require(bias is None or out_dtype != torch.float32, "a bias is not supported with an output in float32")
    product = left.float() @ right.float() * left_scale * right_scale
    return (product if bias is None else product + bias).to(out_dtype or left.dtype)


def _widening(function):
    """For `out_dtype`, which keeps the sums of half-precision inputs in fp32."""

    def multiply(*arguments, **options):
        *tensors, out_dtype = arguments
        left, right = tensors[-2:]
        require(left.dtype == right.dtype, "both matrices must have the same dtype")
        require(out_dtype in (left.dtype, torch.float32), "out_dtype must be the inputs' dtype or float32")
        out = options.pop("out", None)
        product = function(*(each.float() for each in tensors), **options).to(out_dtype)
        return product if out is None else out.resize_(product.shape).copy_(product)

    return multiply


KERNELS = {"aten::_grouped_mm": grouped, "aten::_scaled_mm": scaled} | {
    f"aten::{function.__name__}.{overload}": _widening(function)
    for function in (torch.mm, torch.addmm, torch.bmm)
    for overload in ("dtype", "dtype_out")
}
