"""Splits the blocks into stages, so that the slowest rank is as fast as it can be within its memory.

A rank that is short of memory recomputes, and so is slow. Early ranks are, since they have the most in flight.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import pairwise

from shardplan.compiler.memory.in_flight import after_warm_up
from shardplan.compiler.memory.pipeline import stage_sections
from shardplan.compiler.search.rough_costs import RankCost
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


def _worst_first(rank_costs: Sequence[RankCost]) -> list[list[float]]:
    return [sorted(column, reverse=True) for column in zip(*rank_costs, strict=True)]


class Balancer:
    def __init__(self, sections: SectionCosts, schedule: PipelineSchedule, room: int, offloads: bool) -> None:
        self._sections, self._schedule, self._room, self._offloads = sections, schedule, room, offloads
        self._in_flight = [after_warm_up(schedule, rank) for rank in range(schedule.ranks)]
        self._rank_costs: dict[tuple[range, ...], RankCost] = {}

    def rank_costs(self, counts: BlockCounts) -> list[RankCost]:
        """Of each rank."""
        stages, ranks = stage_sections(counts), self._schedule.ranks
        rank_costs = []
        for rank, in_flight in enumerate(self._in_flight):
            own = tuple(stages[rank::ranks])
            if own not in self._rank_costs:
                self._rank_costs[own] = self._sections.of(own, in_flight).within(self._room, self._offloads)
            rank_costs.append(self._rank_costs[own])
        return rank_costs

    def _moves(self, counts: BlockCounts, rank_costs: Sequence[RankCost]) -> Iterator[BlockCounts]:
        """Each takes a block from the worst rank's largest stage, and gives one to another rank's smallest."""
        ranks = self._schedule.ranks
        *others, worst = sorted(range(ranks), key=rank_costs.__getitem__)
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
            rank_costs = self.rank_costs(counts)
            to_beat = _worst_first(rank_costs)
            better = (
                moved for moved in self._moves(counts, rank_costs) if _worst_first(self.rank_costs(moved)) < to_beat
            )
            if (found := next(better, None)) is None:
                return counts
            counts = found
