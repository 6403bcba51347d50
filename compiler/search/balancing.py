"""Splits the blocks into stages, so that the slowest rank is as fast as it can be within its memory.

A rank that is short of memory recomputes, and so is slow. Early ranks are, since they have the most in flight.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import pairwise

from shardplan.compiler.memory.in_flight import after_warm_up
from shardplan.compiler.memory.pipeline import stage_sections
from shardplan.compiler.search.rough_costs import Verdict
from shardplan.compiler.search.section_costs import SectionCosts
from shardplan.schemas.plan.pipeline import PipelineSchedule

# A block is offered to so many of the ranks with the least to do, and to the neighbours.
_RANKS_TRIED = 3

BlockCounts = tuple[int, ...]
"""The number of blocks in each stage."""


def _even_in_time(sections: SectionCosts, stages: int) -> BlockCounts:
    seconds_until = sections.seconds_until
    blocks = len(seconds_until) - 3  # all but the stem and the tail
    ends = [0]
    for stage in range(1, stages):
        target = seconds_until[-1] * stage / stages
        above = max(bisect_left(seconds_until, target), 1)
        nearest = above if seconds_until[above] - target < target - seconds_until[above - 1] else above - 1
        ends.append(min(max(nearest - 1, ends[-1] + 1), blocks - (stages - stage)))
    return tuple(stop - start for start, stop in pairwise([*ends, blocks]))


def _worst_first(verdicts: Sequence[Verdict]) -> list[list[float]]:
    return [sorted(column, reverse=True) for column in zip(*verdicts, strict=True)]


class Balancer:
    def __init__(self, sections: SectionCosts, schedule: PipelineSchedule, room: int, offloads: bool) -> None:
        self._sections, self._schedule, self._room, self._offloads = sections, schedule, room, offloads
        self._in_flight = [after_warm_up(schedule, rank) for rank in range(schedule.ranks)]
        self._verdicts: dict[tuple[range, ...], Verdict] = {}

    def verdicts(self, counts: BlockCounts) -> list[Verdict]:
        """Of each rank."""
        stages, ranks = stage_sections(counts), self._schedule.ranks
        verdicts = []
        for rank, in_flight in enumerate(self._in_flight):
            own = tuple(stages[rank::ranks])
            if own not in self._verdicts:
                self._verdicts[own] = self._sections.of(own, in_flight).within(self._room, self._offloads)
            verdicts.append(self._verdicts[own])
        return verdicts

    def _moves(self, counts: BlockCounts, verdicts: Sequence[Verdict]) -> Iterator[BlockCounts]:
        """Each takes a block from the worst rank's largest stage, and gives one to another rank's smallest."""
        ranks = self._schedule.ranks
        *others, worst = sorted(range(ranks), key=verdicts.__getitem__)
        giving = max(range(worst, len(counts), ranks), key=counts.__getitem__)
        if counts[giving] == 1:
            return
        for rank in dict.fromkeys((*others[:_RANKS_TRIED], (worst + 1) % ranks, (worst - 1) % ranks)):
            moved = list(counts)
            moved[giving] -= 1
            moved[min(reversed(range(rank, len(counts), ranks)), key=counts.__getitem__)] += 1
            yield tuple(moved)

    def balanced(self) -> BlockCounts:
        """From stages of equal time, blocks move one by one for as long as that helps."""
        counts = _even_in_time(self._sections, self._schedule.ranks * self._schedule.stages_per_rank)
        while True:
            verdicts = self.verdicts(counts)
            to_beat = _worst_first(verdicts)
            better = (moved for moved in self._moves(counts, verdicts) if _worst_first(self.verdicts(moved)) < to_beat)
            if (found := next(better, None)) is None:
                return counts
            counts = found
