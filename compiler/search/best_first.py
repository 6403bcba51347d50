"""Best-first search over options that are costly to work out. A lead is followed only once nothing can be faster."""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from shardplan.compiler.search.pipeline_option import AnyOption
from shardplan.schemas.mesh import Parallel


class Lead(NamedTuple):
    """Options on one mesh that have not been worked out yet."""

    parallel: Parallel
    seconds: float
    """None of them is expected to be faster."""
    follow: Callable[[], Iterable["Lead | AnyOption"]]
    """Gives narrower leads, or options that fit."""


class BestFirst:
    """Finds the fastest option of each mesh. `listed` has the meshes to leave out, and gets those that are found."""

    def __init__(self, leads: Iterable[Lead], listed: set[Parallel]) -> None:
        self._listed = listed
        # Of entries that are equally fast, the one that was given first comes first.
        self._waiting: list[tuple[float, tuple[int, ...], Lead | AnyOption]] = []
        self._add(leads, place=())

    def _add(self, entries: Iterable[Lead | AnyOption], place: tuple[int, ...]) -> None:
        for index, entry in enumerate(entries):
            heapq.heappush(self._waiting, (entry.seconds, (*place, index), entry))

    def within(self, seconds: float = math.inf) -> Iterator[AnyOption]:
        """Fastest first. A later call goes on from there."""
        while self._waiting and self._waiting[0][0] <= seconds:
            _, place, entry = heapq.heappop(self._waiting)
            if entry.parallel in self._listed:
                continue
            if isinstance(entry, Lead):
                self._add(entry.follow(), place)
            else:
                self._listed.add(entry.parallel)
                yield entry
