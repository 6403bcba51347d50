"""Linear layers whose weight is stored in NF4. Values are quantised bit for bit as bitsandbytes does it."""

import math
from collections.abc import Sequence
from functools import cache
from types import ModuleType
from typing import Any, cast

import torch
from torch import nn
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint
from transformers import Conv1D

from shardplan.runtime.compat.torch import unset_fake_temporarily
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.plan.nf4 import SCALES_PER_BLOCK, VALUES_PER_SCALE, Sections


def _kernels() -> ModuleType:
    try:
        from bitsandbytes import functional
    except ImportError:
        hint = "pip install bitsandbytes"
        raise ShardplanError(codes.MISSING_EXTRA.at("adapter", "qlora needs bitsandbytes", hint)) from None
    kernels: ModuleType = functional
    return kernels


@cache
def _scale_levels(device: torch.device) -> torch.Tensor:
    with unset_fake_temporarily():  # the cache outlives a dry run
        levels: torch.Tensor = _kernels().create_dynamic_map().to(device)
    return levels


def pack(rows: torch.Tensor) -> torch.Tensor:
    values, state = _kernels().quantize_4bit(
        rows.contiguous(), blocksize=VALUES_PER_SCALE, compress_statistics=True, quant_type="nf4"
    )
    parts = (each.reshape(-1).view(torch.uint8) for each in (values, state.absmax, state.state2.absmax, state.offset))
    sizes = Sections.of(rows.numel()).padded
    return torch.cat([pad(part, (0, size - len(part))) for part, size in zip(parts, sizes, strict=True)])


def unpack(packed: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    kernels = _kernels()
    elements = math.prod(shape)
    sections = Sections.of(elements)
    # Some versions of FSDP cast bytes along with the other weights. bf16 represents every byte exactly.
    parts = zip(packed.to(torch.uint8).split(sections.padded), sections, strict=True)
    values, scales, block_scales, offset = (part[:size] for part, size in parts)
    levels = _scale_levels(packed.device)
    scales = kernels.dequantize_blockwise(
        scales, absmax=block_scales.view(torch.float32), code=levels, blocksize=SCALES_PER_BLOCK
    )
    state = kernels.QuantState(
        scales + offset.view(torch.float32),
        shape=(elements,),
        blocksize=VALUES_PER_SCALE,
        quant_type="nf4",
        dtype=dtype,
    )
    flat: torch.Tensor = kernels.dequantize_4bit(values[:, None], state)
    return flat.view(shape)


@torch.library.custom_op("shardplan::unpack_nf4", mutates_args=())
def _unpack_in_graph(packed: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """One node of a compiled graph, so that compiling does not depend on how bitsandbytes is written."""
    return unpack(packed, tuple(shape), dtype)


@_unpack_in_graph.register_fake
def _unpacked_shape(packed: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return packed.new_empty(shape, dtype=dtype)


class Nf4Layer(nn.Module):
    """A mixin for linear layers. `weight` is dequantised on each use, and again for the backward pass."""

    packed: nn.Parameter
    rows_shape: tuple[int, ...]
    rounded_to: torch.dtype
    compute_dtype: torch.dtype

    def pack(self, weight: torch.Tensor) -> torch.Tensor:
        return pack((weight.T if isinstance(self, Conv1D) else weight).to(self.rounded_to))

    def unpack(self, packed: torch.Tensor) -> torch.Tensor:
        dequantize = _unpack_in_graph if torch.compiler.is_compiling() else unpack
        rows: torch.Tensor = dequantize(packed, self.rows_shape, self.compute_dtype)
        return rows.T if isinstance(self, Conv1D) else rows

    @property
    def weight(self) -> torch.Tensor:
        return self.unpack(self.packed)

    def forward(self, hidden: torch.Tensor) -> Any:
        return checkpoint(super().forward, hidden, use_reentrant=False, preserve_rng_state=False)


@cache
def _nf4_class(plain: type) -> type:
    """One class for all such layers, or each block would be compiled apart."""
    return type(f"Nf4{plain.__name__}", (Nf4Layer, plain), {})


def quantize_layer(layer: nn.Module, precision: torch.dtype) -> None:
    """Turns the layer into an `Nf4Layer`, in place. On the meta device, the packed bytes are filled in later."""
    _kernels()
    weight = layer.get_parameter("weight").detach()
    del layer.weight
    layer.__class__ = _nf4_class(cast(type, type(layer)))
    assert isinstance(layer, Nf4Layer)
    layer.rows_shape = tuple((weight.T if isinstance(layer, Conv1D) else weight).shape)
    layer.rounded_to = precision
    layer.compute_dtype = precision if weight.is_meta else weight.dtype
    size = sum(Sections.of(weight.numel()).padded)
    packed = weight.new_empty(size, dtype=torch.uint8) if weight.is_meta else layer.pack(weight)
    layer.packed = nn.Parameter(packed, requires_grad=False)
