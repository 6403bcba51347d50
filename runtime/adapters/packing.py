"""Turns a matrix into the bytes that a `Packing` describes, and back. bitsandbytes does the quantising."""

from collections.abc import Sequence
from typing import cast

import torch
from torch.nn.functional import pad

from shardplan.runtime.bitsandbytes import bitsandbytes_kernels, dynamic_levels
from shardplan.schemas.plan.packing import (
    SCALES_PER_BLOCK,
    VALUES_PER_SCALE,
    Packing,
    RowSections,
    ScaleType,
    ValueType,
)

_INT8_MAX = 127
# torch sums this many numbers on one thread, and so in the same order however many threads a rank has.
_SUMMED_AT_ONCE = 2**14
_SCALED_AT_ONCE_ON_CPU = 2**20


def join_sections(sections: Sequence[torch.Tensor], packing: Packing) -> torch.Tensor:
    """`sections` are those that the packing has, in any dtype and shape."""
    parts = (each.reshape(-1).view(torch.uint8) for each in sections)
    sizes = filter(None, packing.sections.padded)
    return torch.cat([pad(part, (0, size - len(part))) for part, size in zip(parts, sizes, strict=True)])


def _section(packed: torch.Tensor, packing: Packing, name: str) -> torch.Tensor:
    """Here and below, `packed` has a row of bytes for each matrix."""
    sections, index = packing.sections, RowSections._fields.index(name)
    # Some versions of FSDP cast bytes along with the other weights. bf16 represents every byte exactly.
    return packed.narrow(1, sum(sections.padded[:index]), sections[index]).to(torch.uint8)


def pack(matrix: torch.Tensor, packing: Packing, same_on_any_threads: bool = False) -> torch.Tensor:
    """Bit for bit as bitsandbytes does it, which centres the scales on their mean.

    The last bit of that mean depends on a CPU's number of threads, unless `same_on_any_threads` is set.
    """
    kernels = bitsandbytes_kernels()
    if packing.values == "int8":
        values, scales, _ = kernels.int8_vectorwise_quant(matrix.contiguous().half())  # its kernel takes only fp16
        return join_sections([values, scales], packing)
    values, state = kernels.quantize_4bit(matrix.contiguous(), blocksize=VALUES_PER_SCALE, quant_type=packing.values)
    scales = state.absmax
    if packing.scales == "fp32":
        return join_sections([values, scales], packing)
    if same_on_any_threads and scales.is_cpu:
        offset = torch.stack([part.sum() for part in scales.split(_SUMMED_AT_ONCE)]).sum() / len(scales)
    else:
        offset = scales.mean()
    scales, state = kernels.quantize_blockwise(scales - offset, blocksize=SCALES_PER_BLOCK)
    levels = [state.code] if packing.sections.levels else []
    return join_sections([values, scales, state.absmax, offset, *levels], packing)


def _in_whole_blocks(rows: torch.Tensor, block: int) -> torch.Tensor:
    """Padded so that no block spans two matrices. One call of a kernel can then take them all."""
    missing = -rows.shape[1] % block
    return pad(rows, (0, missing)) if missing else rows.contiguous()


def _scales(packed: torch.Tensor, packing: Packing) -> torch.Tensor:
    """In fp32, with a row for each matrix."""

    def floats(name: str) -> torch.Tensor:
        return _section(packed, packing, name).view(torch.float32)

    if packing.scales == "fp32":
        return floats("scales")
    scales = _section(packed, packing, "scales")
    centred: torch.Tensor = bitsandbytes_kernels().dequantize_blockwise(
        _in_whole_blocks(scales, SCALES_PER_BLOCK),
        absmax=floats("block_scales").contiguous().flatten(),
        code=floats("levels")[0] if packing.sections.levels else dynamic_levels(packed.device),
        blocksize=SCALES_PER_BLOCK,
    )
    return centred[:, : scales.shape[1]] + floats("offset")


def _from_8_bits(values: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    blocks = values.view(torch.int8).unflatten(1, (scales.shape[1], -1))
    steps = scales[..., None] / _INT8_MAX
    result = torch.empty(blocks.shape, dtype=dtype, device=blocks.device)
    # A GPU casts as it multiplies. A CPU first makes copies in fp32, so it takes a few blocks at a time.
    at_once = max(_SCALED_AT_ONCE_ON_CPU // blocks[:, 0].numel(), 1) if blocks.is_cpu else blocks.shape[1]
    for part, step, out in zip(*(each.split(at_once, dim=1) for each in (blocks, steps, result)), strict=True):
        torch.mul(part, step, out=out)
    return result.flatten(1)


def _from_4_bits(values: torch.Tensor, scales: torch.Tensor, packing: Packing, dtype: torch.dtype) -> torch.Tensor:
    kernels = bitsandbytes_kernels()
    values = _in_whole_blocks(values, VALUES_PER_SCALE // 2)
    blocks = values.numel() * 2 // VALUES_PER_SCALE
    state = kernels.QuantState(
        scales.new_ones(blocks) if packing.has_narrow_blocks else scales.contiguous().flatten(),
        shape=(blocks, VALUES_PER_SCALE),
        blocksize=VALUES_PER_SCALE,
        quant_type=packing.values,
        dtype=torch.float32 if packing.has_narrow_blocks else dtype,
    )
    padded: torch.Tensor = kernels.dequantize_4bit(values.view(-1, 1), state)
    result = padded.view(len(values), -1)[:, : packing.elements]
    if packing.has_narrow_blocks:
        result.unflatten(1, (-1, packing.values_per_scale)).mul_(scales[..., None])
    return result.to(dtype).contiguous()


def _unpack(packed: torch.Tensor, packing: Packing, dtype: torch.dtype) -> torch.Tensor:
    values, scales = _section(packed, packing, "values"), _scales(packed, packing)
    if packing.values == "int8":
        flat = _from_8_bits(values, scales, dtype)
    else:
        flat = _from_4_bits(values, scales, packing, dtype)
    return flat.view(-1, packing.rows, packing.columns)


@torch.library.custom_op("shardplan::unpack", mutates_args=())
def _unpack_in_graph(
    packed: torch.Tensor,
    shape: Sequence[int],
    values: str,
    scales: str,
    values_per_scale: int,
    dtype: torch.dtype,
    after: torch.Tensor | None,
) -> torch.Tensor:
    """One node of a compiled graph, so that compiling does not depend on how bitsandbytes is written."""
    rows, columns = shape
    packing = Packing(rows, columns, cast(ValueType, values), cast(ScaleType, scales), values_per_scale)
    return _unpack(packed, packing, dtype)


@_unpack_in_graph.register_fake
def _unpacked_shape(
    packed: torch.Tensor, shape: Sequence[int], _values: str, _scales: str, _block: int, dtype: torch.dtype, *_: object
) -> torch.Tensor:
    return packed.new_empty((packed.shape[0], *shape), dtype=dtype)


def unpack(
    packed: torch.Tensor, packing: Packing, dtype: torch.dtype, after: torch.Tensor | None = None
) -> torch.Tensor:
    """(matrices, rows, columns), from (matrices, bytes). The number of kernels does not depend on that of matrices.

    A compiled graph unpacks only once it has `after`. It then cannot keep the forward pass's result for the backward.
    """
    if not torch.compiler.is_compiling():
        return _unpack(packed, packing, dtype)
    shape = (packing.rows, packing.columns)
    matrices: torch.Tensor = _unpack_in_graph(
        packed, shape, packing.values, packing.scales, packing.values_per_scale, dtype, after
    )
    return matrices


def _one_to_a_byte(values: torch.Tensor, packing: Packing) -> torch.Tensor:
    if packing.values == "int8":
        return values
    return torch.stack([values >> 4, values & 15], dim=1).flatten()[: packing.elements]


def _as_stored(values: torch.Tensor, packing: Packing) -> torch.Tensor:
    """Undoes `_one_to_a_byte`."""
    if packing.values == "int8":
        return values
    high, low = pad(values, (0, len(values) % 2)).view(-1, 2).unbind(dim=1)
    return high << 4 | low


def split_packed(packed: torch.Tensor, packing: Packing, dim: int, shards: int) -> torch.Tensor:
    """One matrix's bytes as those of `packing.shard(dim, shards)`, shard after shard. Nothing is rounded again."""
    shard = packing.shard(dim, shards)
    values = _one_to_a_byte(_section(packed[None], packing, "values")[0], packing)
    scales = _scales(packed[None], packing)[0].repeat_interleave(packing.values_per_scale // shard.values_per_scale)
    scales = scales[: packing.elements // shard.values_per_scale]
    runs = 1 if dim == 0 else packing.rows  # of neighbouring values, in each shard
    parts = zip(values.view(runs, shards, -1).unbind(1), scales.view(runs, shards, -1).unbind(1), strict=True)
    sections = ([_as_stored(own.flatten(), shard).contiguous(), its.contiguous()] for own, its in parts)
    return torch.cat([join_sections(each, shard) for each in sections])
