"""Coordination between ranks. It uses a gloo group of its own, so it never waits for a GPU."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import TypeVar, cast

import torch
import torch.distributed as dist

from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError

T = TypeVar("T")

_LAZY_VARIABLE = "TORCH_GLOO_LAZY_INIT"
# Up to here a full mesh is cheap, and it has a merit: a rank that dies before its first message is noticed at once.
_MOST_RANKS_IN_FULL_MESH = 128
_LARGEST_TAG = 1
"""Keeps the messages of `largest` apart from other sends on the side group, which have the tag 0."""


@contextmanager
def connecting_on_demand(world_size: int) -> Iterator[None]:
    """In a large job, gloo groups that are made inside it connect two ranks only once those exchange a message.

    Otherwise every pair of ranks connects at the start, which fails at about a thousand. The variable is torch's only
    switch for the groups that it makes itself.
    """
    if world_size <= _MOST_RANKS_IN_FULL_MESH or _LAZY_VARIABLE in os.environ:
        yield
        return
    os.environ[_LAZY_VARIABLE] = "1"
    try:
        yield
    finally:
        del os.environ[_LAZY_VARIABLE]


@cache
def _gloo_group_for(world: dist.ProcessGroup, purpose: str) -> dist.ProcessGroup:
    # Tokenising may take hours. A rank that dies closes its connections, and `run` notices one that falls silent.
    with connecting_on_demand(world.size()):
        return cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=timedelta(days=365)))


def side_group() -> dist.ProcessGroup:
    """The group for coordination. The first call is a collective."""
    return _gloo_group_for(dist.group.WORLD, "coordination")


def saving_group() -> dist.ProcessGroup:
    """The group on which checkpoints are written, while the others are in use. The first call is a collective."""
    return _gloo_group_for(dist.group.WORLD, "saving")


def on_first_rank(work: Callable[[], T]) -> T:
    """A collective. Every rank gets the first rank's result, or raises its `ShardplanError`."""
    group = side_group()
    outcome: list[T | ShardplanError | None] = [None]
    if dist.get_rank() == 0:
        try:
            outcome[0] = work()
        except ShardplanError as error:
            outcome[0] = error
    dist.broadcast_object_list(outcome, src=0, group=group)
    if isinstance(outcome[0], ShardplanError):
        raise outcome[0]
    return cast(T, outcome[0])


def from_every_rank(work: Callable[[], T], group: dist.ProcessGroup | None = None) -> list[T]:
    """A collective. Every rank gets all the ranks' results, or raises the `ShardplanError` of the first that failed."""
    outcome: T | ShardplanError
    try:
        outcome = work()
    except ShardplanError as error:
        outcome = error
    outcomes = [outcome] * dist.get_world_size()
    dist.all_gather_object(outcomes, outcome, group=group or side_group())
    for each in outcomes:
        if isinstance(each, ShardplanError):
            raise each
    return cast(list[T], outcomes)


def say(message: str) -> None:
    """Prints on the first rank."""
    if dist.get_rank() == 0:
        print(message, file=sys.stderr)


def largest(value: int) -> int:
    """A collective: the largest of the ranks' values.

    Each step of a run calls it. It takes log2(ranks) messages in a row, where gloo's all-reduce goes round all ranks.
    """
    group, rank, ranks = side_group(), dist.get_rank(), dist.get_world_size()
    value, distance = int(value), 1
    while distance < ranks:
        sent, received = torch.tensor([value]), torch.tensor([0])
        sending = group.send([sent], (rank + distance) % ranks, _LARGEST_TAG)
        group.recv([received], (rank - distance) % ranks, _LARGEST_TAG).wait()
        sending.wait()
        value = max(value, int(received))
        distance *= 2
    return value


def rank_where(condition: bool) -> int | None:
    """A collective: a rank on which the condition holds, if there is one."""
    rank = largest(dist.get_rank() + 1 if condition else 0)
    return rank - 1 if rank else None


def require_one_plan(fingerprint: str) -> None:
    """A collective. Raises on every rank unless all have the same plan."""
    first = on_first_rank(lambda: fingerprint)
    if (rank := rank_where(fingerprint != first)) is not None:
        message = f"rank {rank} has another plan than rank 0, whose fingerprint is {first[:12]}"
        raise ShardplanError(codes.PLANS_DIFFER.at("", message, "compile once, and give every node that file"))
