"""A weight that a checkpoint stores in bitsandbytes' 4 bits. Reading it needs only torch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from shardplan.files.four_bit_headers import BLOCK_SCALES, LEVELS, SCALE_LEVELS, SCALES, FourBitState
from shardplan.runtime.tensors import slices
from shardplan.schemas.arithmetic import ceil_div
from shardplan.schemas.plan.layout import Box
from shardplan.schemas.plan.packing import Packing


@dataclass(frozen=True)
class FourBitWeight:
    state: FourBitState
    read: Callable[[str], torch.Tensor]
    """Returns a stored tensor, given what follows the weight's key in its own."""

    def _part(self, suffix: str, dtype: torch.dtype) -> torch.Tensor:
        """The values may be stored as wider numbers than bytes, and padded to a whole one."""
        return self.read(suffix).flatten().view(torch.uint8)[: self.state.part_bytes[suffix]].view(dtype)

    def values(self) -> torch.Tensor:
        """Two to a byte, the first in its high half."""
        return self._part("", torch.uint8)

    def scales(self) -> torch.Tensor:
        """In fp32."""
        if self.state.scales_per_block is None:
            return self._part(SCALES, torch.float32)
        levels = self._part(SCALE_LEVELS, torch.float32)[self._part(SCALES, torch.uint8).int()]
        factors = self._part(BLOCK_SCALES, torch.float32).repeat_interleave(self.state.scales_per_block)
        return levels * factors[: len(levels)] + self.state.offset

    def sections(self, packing: Packing) -> list[torch.Tensor]:
        """Those of a packing that suits the state."""
        if packing.scales == "fp32":
            return [self.values(), self.scales()]
        scales, block_scales, levels = (self._part(each, torch.uint8) for each in (SCALES, BLOCK_SCALES, SCALE_LEVELS))
        return [self.values(), scales, block_scales, torch.tensor(self.state.offset, dtype=torch.float32), levels]

    def dequantized(self, box: Box) -> torch.Tensor:
        """The part `box`, in fp32. Only the blocks that overlap its rows are expanded."""
        rows, *inner = box
        row_shape, block = self.state.shape[1:], self.state.values_per_scale
        start, stop = rows.start * math.prod(row_shape), rows.stop * math.prod(row_shape)
        first, last = start // block, ceil_div(stop, block)
        levels, byte = self._part(LEVELS, torch.float32), torch.arange(256)
        pairs = torch.stack([levels[byte >> 4], levels[byte & 15]], dim=1)
        stored = self.values()[first * block // 2 : last * block // 2]
        whole_blocks = torch.nn.functional.pad(stored, (0, -len(stored) % (block // 2)))
        values = pairs.index_select(0, whole_blocks.int()).view(-1, block).mul_(self.scales()[first:last, None])
        wanted = values.flatten()[start - first * block : stop - first * block]
        return wanted.view(len(rows), *row_shape)[slices((range(len(rows)), *inner))]


def stacked_sections(weights: Sequence[FourBitWeight]) -> list[torch.Tensor]:
    """The values and the fp32 scales of a matrix that has the rows of each weight in turn. They have whole blocks."""
    return [torch.cat([each.values() for each in weights]), torch.cat([each.scales() for each in weights])]
