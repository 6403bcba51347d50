"""The bytes of a weight in NF4. They form one flat tensor, so that FSDP shards the scales along with the values."""

from typing import NamedTuple

from shardplan.schemas.arithmetic import ceil_div
from shardplan.schemas.precision import DTYPE_BYTES, StoredType

PACKED_DTYPE: StoredType = "uint8"
VALUES_PER_SCALE = 64
SCALES_PER_BLOCK = 256
_VALUES_PER_BYTE = 2
_ALIGNMENT = 16


class Sections(NamedTuple):
    """The bytes of each section of the flat tensor, in order."""

    values: int
    scales: int
    block_scales: int
    offset: int

    @classmethod
    def of(cls, elements: int) -> "Sections":
        scales = ceil_div(elements, VALUES_PER_SCALE)
        return cls(
            values=ceil_div(elements, _VALUES_PER_BYTE),
            scales=scales,
            block_scales=ceil_div(scales, SCALES_PER_BLOCK) * DTYPE_BYTES["fp32"],
            offset=DTYPE_BYTES["fp32"],
        )

    @property
    def padded(self) -> list[int]:
        return [ceil_div(size, _ALIGNMENT) * _ALIGNMENT for size in self]
