"""Random weights that do not depend on the layout: seeded by name and by fixed block of rows."""

import hashlib
import math
from typing import assert_never

import torch

from shardplan.runtime.tensors import slices
from shardplan.schemas.origins import Constant, Distribution, Normal, Uniform
from shardplan.schemas.plan.layout import Box

_BLOCK_ELEMENTS = 2**20


def seed_for(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])


def _block(draw: Distribution, shape: tuple[int, ...], seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    match draw:
        case Normal():
            return torch.empty(shape).normal_(draw.mean, draw.std, generator=generator)
        case Uniform():
            return torch.empty(shape).uniform_(draw.low, draw.high, generator=generator)
        case Constant():
            return torch.full(shape, draw.value)
        case _:
            assert_never(draw)


def random_shard(draw: Distribution, name: str, shape: tuple[int, ...], box: Box, seed: int) -> torch.Tensor:
    """Only the blocks that overlap `box` are drawn."""
    if not shape:
        return _block(draw, (), seed_for(seed, name, 0))
    wanted, *inner = box
    part = torch.empty(tuple(map(len, box)))
    rows = max(_BLOCK_ELEMENTS // max(math.prod(shape[1:]), 1), 1)
    for start in range(wanted.start - wanted.start % rows, wanted.stop, rows) if wanted else ():
        block = _block(draw, (min(rows, shape[0] - start), *shape[1:]), seed_for(seed, name, start))
        low, high = max(start, wanted.start), min(start + rows, wanted.stop)
        part[low - wanted.start : high - wanted.start] = block[slices((range(low - start, high - start), *inner))]
    return part
