"""Expands a part of a block-scaled FP8 or FP4 weight to fp32. The rest of the weight is not read."""

from typing import Protocol

import torch

from shardplan.runtime.tensors import slices
from shardplan.schemas.arithmetic import ceil_div
from shardplan.schemas.plan.layout import Box

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_FP4_PER_BYTE = 2


class Sliceable(Protocol):
    """A tensor, or one in a file that is read as it is sliced."""

    def __getitem__(self, index: tuple[slice, ...], /) -> torch.Tensor: ...


def _unpack_fp4(packed: torch.Tensor) -> torch.Tensor:
    """Two values a byte along the last dim, low half first. The high bit of each is its sign."""
    values = torch.tensor([*_E2M1, *(-value for value in _E2M1)])
    byte = torch.arange(256)
    pairs = torch.stack([values[byte & 15], values[byte >> 4]], dim=1)
    return pairs[packed.view(torch.uint8).int()].flatten(-2)


def _as_factors(scales: torch.Tensor) -> torch.Tensor:
    """A scale stored in a byte is an exponent with a bias of 127."""
    return torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()


def _blocks_of(span: range, block_size: int) -> range:
    """The blocks that the span overlaps."""
    return range(span.start // block_size, ceil_div(span.stop, block_size))


def fp4_part(packed: Sliceable, box: Box) -> torch.Tensor:
    """The part `box` of a weight's FP4 values, before they are scaled."""
    *outer, columns = box
    values = _unpack_fp4(packed[slices((*outer, _blocks_of(columns, _FP4_PER_BYTE)))])
    return values.narrow(-1, columns.start % _FP4_PER_BYTE, len(columns))


def _block_size(size: int, count: int, stated: int) -> int:
    if stated > 0 and ceil_div(size, stated) == count:
        return stated
    if not count or size % count:
        raise ValueError(f"{count} scales do not cover {size} values in equal blocks")
    return size // count


def block_factors(
    scales: torch.Tensor, block: tuple[int, int] | None, shape: tuple[int, ...], box: Box
) -> torch.Tensor:
    """What multiplies each value in the part `box` of a weight.

    One scale covers a block of the last two dims. The blocks at the far edges may be short.
    """
    if scales.numel() == 1:
        return _as_factors(scales).reshape(())
    if scales.ndim != len(shape) or len(shape) < 2:
        raise ValueError(f"scales of shape {tuple(scales.shape)} do not suit a weight of {shape}")
    stated = (0,) * (len(shape) - 2) + (block or (0, 0))
    block_sizes = list(map(_block_size, shape, scales.shape, stated))
    blocks = tuple(map(_blocks_of, box, block_sizes))
    factors = _as_factors(scales[slices(blocks)])
    for dim in reversed(range(len(shape))):  # the last dim first, so that the others copy whole rows
        block_of_value = torch.arange(box[dim].start, box[dim].stop) // block_sizes[dim]
        factors = factors.index_select(dim, block_of_value - blocks[dim].start)
    return factors


def mxfp4_part(blocks: Sliceable, scales: Sliceable, group_bytes: int, box: Box) -> torch.Tensor:
    """The part `box` of (experts, inputs, outputs), which is stored as (experts, outputs, groups, `group_bytes`)."""
    experts, inputs, outputs = box
    group_size = group_bytes * _FP4_PER_BYTE
    stored = slices((experts, outputs, _blocks_of(inputs, group_size)))
    values = _unpack_fp4(blocks[stored]).mul_(_as_factors(scales[stored]).unsqueeze(-1))
    return values.flatten(-2).narrow(-1, inputs.start % group_size, len(inputs)).transpose(-2, -1)
