"""The bytes of a quantised matrix. They form one row, so that FSDP shards the scales along with the values."""

import math
from typing import Literal, NamedTuple

from shardplan.schemas.arithmetic import ceil_div
from shardplan.schemas.precision import DTYPE_BYTES, StoredType

ValueType = Literal["nf4", "fp4", "int8"]
ScaleType = Literal["fp32", "8bit", "8bit_with_levels"]
"""A scale in 8 bits picks one of 256 levels. Those are bitsandbytes' own, or a checkpoint's and then stored too."""

PACKED_DTYPE: StoredType = "uint8"
VALUES_PER_SCALE = 64
"""In 4 bits. In 8 bits, a row has one scale."""
SCALES_PER_BLOCK = 256
_LEVELS = 256
_ALIGNMENT = 16
_FP32 = DTYPE_BYTES["fp32"]


class RowSections(NamedTuple):
    """The bytes of each section of the row, in order."""

    values: int
    scales: int
    block_scales: int = 0
    offset: int = 0
    levels: int = 0

    @property
    def padded(self) -> list[int]:
        return [ceil_div(size, _ALIGNMENT) * _ALIGNMENT for size in self]


class Packing(NamedTuple):
    """How one matrix is stored: a linear layer's weight as (outputs, inputs), a shard of that, or one expert's."""

    rows: int
    columns: int
    values: ValueType = "nf4"
    scales: ScaleType = "8bit"
    values_per_scale: int = VALUES_PER_SCALE

    @property
    def elements(self) -> int:
        return self.rows * self.columns

    @property
    def sections(self) -> RowSections:
        values = self.elements if self.values == "int8" else ceil_div(self.elements, 2)
        scales = ceil_div(self.elements, self.values_per_scale)
        if self.scales == "fp32":
            return RowSections(values, scales * _FP32)
        levels = _LEVELS * _FP32 if self.scales == "8bit_with_levels" else 0
        return RowSections(values, scales, ceil_div(scales, SCALES_PER_BLOCK) * _FP32, _FP32, levels)

    @property
    def size(self) -> int:
        return sum(self.sections.padded)

    @property
    def has_narrow_blocks(self) -> bool:
        """Whether bitsandbytes has no kernel for blocks this short, so that the values are scaled apart, in fp32."""
        return self.values != "int8" and self.values_per_scale < VALUES_PER_SCALE

    def shard(self, dim: int, shards: int) -> "Packing":
        """One of the equal parts that tensor parallelism cuts along `dim`. It has the whole matrix's values.

        Its scales are in fp32, since those in 8 bits are grouped across the cuts. Where a cut goes through a block, all
        blocks are divided into shorter ones that repeat their scale.
        """
        rows, columns = (self.rows // shards, self.columns) if dim == 0 else (self.rows, self.columns // shards)
        contiguous = rows * columns if dim == 0 else columns
        return Packing(rows, columns, self.values, "fp32", math.gcd(self.values_per_scale, contiguous))


def packed_name(parameter: str) -> str:
    """The name of the bytes that replace a linear layer's `weight`, or a matrix of fused experts."""
    module, dot, leaf = parameter.rpartition(".")
    return f"{module}{dot}packed" if leaf == "weight" else f"{parameter}_packed"
