"""8-bit optimizer state in a checkpoint.

The bytes have the parameter's shape, and load on any layout. Their scales belong to the shard that wrote them, and are
saved under its bounds. A shard with other bounds expands the bytes with those scales, and quantises them again.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch

from shardplan.runtime.bitsandbytes import bitsandbytes_kernels
from shardplan.runtime.optimizers.adamw_8bit import levels_of, quantized_pieces
from shardplan.runtime.optimizers.shard import TrainedShard
from shardplan.schemas.arithmetic import ceil_div
from shardplan.schemas.optimizers import MOMENTS, VALUES_PER_SCALE, scales_of
from shardplan.schemas.plan.layout import Box


def scales_key(tensor: str, parameter: str, box: Box) -> str:
    """As in `exp_avg_scales/lm_head.weight/0:128,0:64`."""
    return f"{tensor}/{parameter}/{','.join(f'{span.start}:{span.stop}' for span in box)}"


def holds_scales(key: str) -> bool:
    return key.partition("/")[0] in map(scales_of, MOMENTS)


def _saved_boxes(keys: Iterable[str]) -> dict[str, set[Box]]:
    """For each parameter, the shards that it was saved in."""
    boxes = defaultdict(set)
    for key in filter(holds_scales, keys):
        parameter, _, bounds = key.partition("/")[2].rpartition("/")
        boxes[parameter].add(tuple(range(*map(int, span.split(":"))) for span in bounds.split(",")))
    return boxes


def _overlap(first: Box, second: Box) -> bool:
    return all(max(a.start, b.start) < min(a.stop, b.stop) for a, b in zip(first, second, strict=True))


def _scale_of_each_value(start: int, count: int, box: Box, saved: Mapping[Box, torch.Tensor]) -> torch.Tensor:
    """For `count` values of the flattened shard `box`, from `start` on."""
    device, row_elements = next(iter(saved.values())).device, math.prod(map(len, box[1:]))
    rows = box[0][start // row_elements : ceil_div(start + count, row_elements)]
    in_shard = torch.unravel_index(torch.arange(start, start + count, device=device), tuple(map(len, box)))
    found = torch.zeros(count, device=device)
    for other, scales in saved.items():
        if _overlap(other, (rows, *box[1:])):
            is_inside, flat = torch.ones_like(found, dtype=torch.bool), torch.zeros_like(in_shard[0])
            for places, own, span in zip(in_shard, box, other, strict=True):
                in_other = places + (own.start - span.start)
                is_inside &= (in_other >= 0) & (in_other < len(span))
                flat = flat * len(span) + in_other
            found = torch.where(is_inside, scales[flat * is_inside // VALUES_PER_SCALE], found)
    return found


class Requantization:
    """For the shards that a checkpoint with these keys was not saved in. Call `finish` once `needed` is loaded."""

    def __init__(self, shards: Mapping[str, TrainedShard], keys: Iterable[str]) -> None:
        self.absent: set[str] = set()
        """The keys of this rank's scales that the checkpoint lacks."""
        self.needed: dict[str, torch.Tensor] = {}
        """The scales to load in their place."""
        self._moments: list[tuple[TrainedShard, str, dict[Box, torch.Tensor]]] = []
        for name, boxes in _saved_boxes(keys).items():
            if name in shards and all(shards[name].box) and shards[name].box not in boxes:
                for moment in MOMENTS:
                    self._add(shards[name], moment, [box for box in boxes if _overlap(box, shards[name].box)])

    def _add(self, shard: TrainedShard, moment: str, boxes: list[Box]) -> None:
        name, tensor = shard.planned.name, scales_of(moment)
        saved = {
            box: shard.state[tensor].new_empty(ceil_div(math.prod(map(len, box)), VALUES_PER_SCALE)) for box in boxes
        }
        self.absent.add(scales_key(tensor, name, shard.box))
        self.needed |= {scales_key(tensor, name, box): scales for box, scales in saved.items()}
        self._moments.append((shard, moment, saved))

    def finish(self) -> None:
        for shard, moment, saved in self._moments:
            levels, start = levels_of(moment, shard.weight.device), 0
            for codes, scales in quantized_pieces(shard, moment):
                values = levels[codes.int()] * _scale_of_each_value(start, len(codes), shard.box, saved)
                new_codes, state = bitsandbytes_kernels().quantize_blockwise(values, levels, blocksize=VALUES_PER_SCALE)
                codes.copy_(new_codes)
                scales.copy_(state.absmax)
                start += len(codes)
