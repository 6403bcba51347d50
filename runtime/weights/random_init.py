"""Random initialisation that does not depend on the layout: each fixed block of a weight's rows has its own seed."""

import hashlib
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import assert_never

import torch

from shardplan.runtime.tensors import slices
from shardplan.schemas.origins import Constant, Distribution, Normal, Uniform
from shardplan.schemas.plan.layout import Box

_BLOCK_ELEMENTS = 2**20


def seed_for(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds torch's CPU generator, and restores its state afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def _block(distribution: Distribution, shape: tuple[int, ...], seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    match distribution:
        case Normal():
            return torch.empty(shape).normal_(distribution.mean, distribution.std, generator=generator)
        case Uniform():
            return torch.empty(shape).uniform_(distribution.low, distribution.high, generator=generator)
        case Constant():
            return torch.full(shape, distribution.value)
        case _:
            assert_never(distribution)


def random_shard(distribution: Distribution, name: str, shape: tuple[int, ...], box: Box, seed: int) -> torch.Tensor:
    """The part `box` of a random weight. Only the blocks that overlap it are sampled."""
    if not shape:
        return _block(distribution, (), seed_for(seed, name, 0))
    wanted, *inner = box
    shard = torch.empty(tuple(map(len, box)))
    if not wanted:
        return shard
    row_elements = max(math.prod(shape[1:]), 1)
    block_rows = max(_BLOCK_ELEMENTS // row_elements, 1)
    first_block = wanted.start - wanted.start % block_rows
    for start in range(first_block, wanted.stop, block_rows):
        stop = min(start + block_rows, shape[0])
        block = _block(distribution, (stop - start, *shape[1:]), seed_for(seed, name, start))
        low, high = max(start, wanted.start), min(stop, wanted.stop)
        shard[low - wanted.start : high - wanted.start] = block[slices((range(low - start, high - start), *inner))]
    return shard
