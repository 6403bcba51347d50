"""The bytes of a weight in NF4. They form one flat tensor, so that FSDP shards the scales along with the values."""

from typing import NamedTuple

VALUES_PER_SCALE = 64
SCALES_PER_BLOCK = 256
_ALIGNMENT = 16


class Sections(NamedTuple):
    """The bytes of each, in order."""

    values: int
    scales: int
    block_scales: int
    offset: int

    @classmethod
    def of(cls, elements: int) -> "Sections":
        scales = -(-elements // VALUES_PER_SCALE)
        return cls(values=-(-elements // 2), scales=scales, block_scales=4 * -(-scales // SCALES_PER_BLOCK), offset=4)

    @property
    def padded(self) -> list[int]:
        return [size + -size % _ALIGNMENT for size in self]
