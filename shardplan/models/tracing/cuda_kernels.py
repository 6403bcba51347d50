"""CUDA's attention kernels on fake tensors: the inputs that each takes, and the tensors that it keeps."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch.nn import functional
from torch.nn.attention import varlen

from shardplan.compiler.passes.attention import FLASH_MAX_HEAD_DIM
from shardplan.runtime.compat.operators import efficient_attention
from shardplan.runtime.compat.torch import sdpa_with_scores
from shardplan.schemas.gpus import GpuFeatures
from shardplan.training.kernels import flex_attention

_ALIGNED_BYTES = 16


class _Fused(torch.autograd.Function):
    """Any kernel that stores no scores. It keeps its inputs, its output and a number for each query."""

    @staticmethod
    def forward(
        ctx: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: torch.Tensor | None,
        dropout: float | None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """`dropout` is None for a kernel that is compiled, and so is no operator to selective checkpointing."""
        rows, heads, tokens, _ = query.shape
        if dropout is None:
            output = query.new_empty(rows, tokens, heads, value.shape[-1]).transpose(1, 2)
            log_denominator = query.new_empty(rows, heads, tokens, dtype=torch.float32)
        else:
            output, log_denominator = efficient_attention(query, key, value, dropout)
        ctx.save_for_backward(query, key, value, mask, output, log_denominator)
        return output, log_denominator

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return *map(torch.empty_like, ctx.saved_tensors[:3]), None, None


def _fused(*inputs: torch.Tensor | float | None) -> tuple[torch.Tensor, torch.Tensor]:
    results: tuple[torch.Tensor, torch.Tensor] = _Fused.apply(*inputs)  # type: ignore[no-untyped-call]
    return results


def _is_aligned(*tensors: torch.Tensor) -> bool:
    return all(each.stride(-1) == 1 and each.shape[-1] * each.element_size() % _ALIGNED_BYTES == 0 for each in tensors)


def _flash_refusal(gpu: GpuFeatures, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> str | None:
    if not gpu.fast_kernels:
        return "FlashAttention does not run on this GPU"
    if not query.dtype == key.dtype == value.dtype == torch.bfloat16:
        return f"FlashAttention takes bf16, not {query.dtype}"
    if not (query.shape[-1] == value.shape[-1] <= FLASH_MAX_HEAD_DIM and _is_aligned(query, key, value)):
        return f"FlashAttention takes no heads of {query.shape[-1]} with values of {value.shape[-1]}"
    return None


def _varlen(gpu: GpuFeatures, real: Any, *inputs: Any, **options: Any) -> Any:
    if refusal := _flash_refusal(gpu, *inputs[:3]):
        raise RuntimeError(refusal)
    return real(*inputs, **options)


def _sdpa(
    gpu: GpuFeatures,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    *more: Any,
    **options: Any,
) -> torch.Tensor:
    """Chooses as torch does before 2.14, when the memory-efficient kernel takes no grouped heads."""
    is_flash = attn_mask is None and _flash_refusal(gpu, query, key, value) is None
    has_dtype = gpu.bf16 or query.dtype != torch.bfloat16
    is_efficient = has_dtype and query.shape[1] == key.shape[1] and _is_aligned(query, key, value)
    mask = None if attn_mask is None else attn_mask.to(query.dtype)
    if query.ndim == 4 and (is_flash or is_efficient):
        dropout = more[0] if more else options.get("dropout_p", 0.0)
        return _fused(query, key, value, mask, dropout)[0]
    return sdpa_with_scores(query, key, value, mask, *more, **options)


@contextmanager
def cuda_kernels(gpu: GpuFeatures) -> Iterator[None]:
    """For a dry run of a plan for that GPU."""
    with (
        patch.object(functional, "scaled_dot_product_attention", partial(_sdpa, gpu)),
        patch.object(varlen, "varlen_attn", partial(_varlen, gpu, varlen.varlen_attn)),
        patch.object(flex_attention, "flex_kernel", lambda: lambda *inputs: _fused(*inputs[:3], None, None)),
        patch.object(flex_attention, "block_mask", lambda *_, **__: None),
    ):
        yield
