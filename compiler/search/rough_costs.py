"""A rough memory and time for some sections, in which recomputing trades one for the other along straight lines."""

from collections.abc import Iterable
from typing import NamedTuple

from shardplan.compiler.job import Settings
from shardplan.compiler.memory.estimate import Estimator
from shardplan.compiler.memory.footprint import Footprint
from shardplan.compiler.memory.replay import Segment, defers_reduction, reshards
from shardplan.compiler.memory.sections import Section
from shardplan.compiler.memory.sizes import UnitBytes
from shardplan.compiler.search.option import Option
from shardplan.compiler.search.pipeline_speed import RankTime, evenly_split
from shardplan.compiler.search.recomputing import uniform_choices, with_least_recomputed
from shardplan.schemas.arithmetic import ceil_div
from shardplan.schemas.plan.pipeline import PipelineSchedule

# The rough memory may be too high by this share of a device's room.
MEMORY_DOUBT = 0.05


class Ways(NamedTuple):
    """A figure for each way to run all the blocks. One that the spec rules out has the figure of the next."""

    plain: float
    selective: float
    checkpointed: float

    def times(self, factor: float) -> "Ways":
        return Ways(self.plain * factor, self.selective * factor, self.checkpointed * factor)


class RankCost(NamedTuple):
    """The lower one is the better."""

    overflow: float
    """The bytes that are too many, however much is recomputed."""
    seconds: float
    need: float
    """The bytes with no more recomputed than the spec asks for."""


class Costs(NamedTuple):
    lasting: float
    """The bytes that recomputing does not change."""
    saved: Ways
    seconds: Ways

    def _seconds_to_free(self, excess: float) -> float:
        saved, (plain, selective, checkpointed) = self.saved, self.seconds
        by_selective, by_whole = saved.plain - saved.selective, saved.plain - saved.checkpointed
        if excess <= 0 or excess >= by_whole:
            return plain if excess <= 0 else checkpointed
        only_whole = plain + (checkpointed - plain) * excess / by_whole
        if excess < by_selective:
            return min(only_whole, plain + (selective - plain) * excess / by_selective)
        share = (excess - by_selective) / (by_whole - by_selective)
        return min(only_whole, selective + (checkpointed - selective) * share)

    def within(self, room: float, offloads: bool) -> RankCost:
        """With just enough recomputed to stay within `room`. Offloading is taken to free the rest at no cost."""
        need = self.lasting + self.saved.plain
        least = self.lasting + (0 if offloads else self.saved.checkpointed)
        return RankCost(max(least - room, 0), self._seconds_to_free(need - room), need)


def times_of(option: Option) -> Ways:
    choices = uniform_choices(with_least_recomputed(option))
    return Ways(choices[0].seconds, choices[min(1, len(choices) - 1)].seconds, choices[-1].seconds)


def _saved(estimator: Estimator, section: Section, settings: Settings) -> Ways:
    sizes = estimator.sizes(section, estimator.batches(settings))
    plain = Segment(section, sizes, 1).saved
    asked = estimator.job.spec.train.activation_checkpointing
    if asked is False or not section.is_block:
        return Ways(plain, plain, plain)
    checkpointed = Segment(section, sizes, 1, kept=0).saved
    selective = Segment(section, sizes, 1, kept=sizes.costly).saved
    if asked == "auto":
        return Ways(plain, checkpointed if sizes.costly is None else selective, checkpointed)
    return Ways(1, 1, 1).times(checkpointed if asked is True else selective)


def saved_bytes(estimator: Estimator, settings: Settings) -> Ways:
    """By one forward pass."""
    counts = estimator.footprint.section_counts
    return Ways(
        *map(sum, zip(*(_saved(estimator, each, settings).times(count) for each, count in counts), strict=True))
    )


def lasting_bytes(footprint: Footprint, settings: Settings) -> int:
    """The state, the weights that stay gathered, and the gradients that wait to be reduced."""
    state = footprint.on_device
    lasting = state.parameters + state.gradients + state.optimizer
    for unit, count in footprint.unit_counts:
        if defers_reduction(unit, settings):
            lasting += count * (unit.weights + unit.accumulated - unit.kept)
        elif not reshards(unit, settings):
            lasting += count * unit.weights
    return lasting


def working_bytes(estimator: Estimator, section: Section, settings: Settings) -> int:
    """What the section needs only while it runs."""
    sizes = estimator.sizes(section, estimator.batches(settings))
    peak = max(map(sum, (sizes.forward, *sizes.backward))) - _saved(estimator, section, settings).checkpointed
    working = int(peak) if section.has_backward else 0
    for unit in section.all_units:
        working += 0 if defers_reduction(unit, settings) else unit.reduced
        working += unit.weights if reshards(unit, settings) else 0
    return working


def largest_working_bytes(estimator: Estimator, settings: Settings) -> int:
    """Of the blocks, since every stage has one."""
    blocks = (section for section, _ in estimator.footprint.section_counts if section.is_block)
    return max((working_bytes(estimator, section, settings) for section in blocks), default=0)


class BlockShares(NamedTuple):
    """How evenly ranks can share the model, given that blocks are not divided."""

    blocks: int
    weights: tuple[tuple[int, float], ...]
    """For each kind of block, how many there are and the share of all weights that one has."""

    @classmethod
    def of(cls, footprint: Footprint) -> "BlockShares":
        def stored(units: Iterable[UnitBytes]) -> int:
            return sum(unit.weights // unit.shards for unit in units)

        total = sum(stored([unit]) * count for unit, count in footprint.unit_counts) or 1
        kinds = ((count, stored(each.all_units) / total) for each, count in footprint.section_counts if each.is_block)
        return cls(footprint.blocks, tuple(kinds))

    def most_time(self, ranks: int) -> float:
        """The share that some rank has at least. The head counts as a block."""
        return max(ceil_div(self.blocks, ranks) / (self.blocks + 1), 1 / ranks)

    def most_weights(self, ranks: int) -> float:
        return max([1 / ranks, *(ceil_div(count, ranks) * share for count, share in self.weights)])


class WholeModel(NamedTuple):
    """The bytes of all the sections, from which a pipeline is judged before its stages are chosen."""

    shares: BlockShares
    lasting: float
    working: float
    saved: Ways

    def _in_flight(self, schedule: PipelineSchedule) -> float:
        """As a share of the whole model's forward pass.

        Balancing moves blocks away from the first ranks, so one a third of the way along stands for the slowest.
        """
        passes = (2 * schedule.in_flight(0) + schedule.in_flight(schedule.ranks - 1)) / 3
        return passes / (schedule.ranks * schedule.stages_per_rank)

    def least_bytes(self, schedule: PipelineSchedule, offloads: bool) -> float:
        saved = 0 if offloads else self.saved.checkpointed * self._in_flight(schedule)
        return self.lasting * self.shares.most_weights(schedule.ranks) + self.working + saved

    def may_fit(self, schedule: PipelineSchedule, room: int, offloads: bool) -> bool:
        return self.least_bytes(schedule, offloads) <= room * (1 + MEMORY_DOUBT)

    def step_seconds(self, schedule: PipelineSchedule, room: int, seconds: Ways, once_a_step: float = 0.0) -> float:
        """`seconds` are those of all the sections on one rank. `once_a_step` is the part outside the passes."""
        ranks = schedule.ranks
        costs = Costs(self.lasting / ranks + self.working, self.saved.times(self._in_flight(schedule)), seconds)
        total = costs.within(room, offloads=False).seconds
        uneven = total * (self.shares.most_time(ranks) - 1 / ranks)
        return evenly_split(schedule, RankTime(total, total - once_a_step)) + uneven
