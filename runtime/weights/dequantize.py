"""Expands block-scaled FP8 and FP4 weights to fp32."""

import math

import torch

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def unpack_fp4(packed: torch.Tensor) -> torch.Tensor:
    """Two values a byte along the last dim, low half first. The high bit of each is its sign."""
    values = torch.tensor([*_E2M1, *(-value for value in _E2M1)])
    byte = torch.arange(256)
    pairs = torch.stack([values[byte & 15], values[byte >> 4]], dim=1)
    return pairs[packed.view(torch.uint8).int()].flatten(-2)


def _as_factors(scales: torch.Tensor) -> torch.Tensor:
    """A scale stored in a byte is an exponent with a bias of 127."""
    return torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()


def dequantize_blocks(weight: torch.Tensor, scales: torch.Tensor, block: tuple[int, int] | None) -> torch.Tensor:
    """One scale covers a block of the last two dims. The blocks at the far edges may be short."""
    is_fp4 = not weight.is_floating_point()
    values = unpack_fp4(weight) if is_fp4 else weight.float()
    factors = _as_factors(scales)
    if factors.numel() == 1:
        return values * factors.reshape(())
    if factors.ndim != values.ndim:
        raise ValueError(f"scales of shape {tuple(scales.shape)} do not suit a weight of {tuple(values.shape)}")
    for dim, stated in zip((-2, -1), block or (0, 0), strict=True):
        size, count = values.shape[dim], factors.shape[dim]
        fits_stated = stated > 0 and math.ceil(size / stated) == count
        if not fits_stated and size % count:
            raise ValueError(f"{count} scales do not cover {size} values in equal blocks")
        block_size = stated if fits_stated else size // count
        factors = factors.repeat_interleave(block_size, dim).narrow(dim, 0, size)
    return values * factors


def dequantize_mxfp4(blocks: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """From (experts, outputs, groups, 16) bytes to (experts, inputs, outputs)."""
    return (unpack_fp4(blocks) * _as_factors(scales).unsqueeze(-1)).flatten(-2).transpose(-2, -1)
