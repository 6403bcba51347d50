"""A rough time and memory for each section of a pipeline. They add up, so that many splits can be compared quickly."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from shardplan.compiler.job import Settings
from shardplan.compiler.memory.estimate import Estimator
from shardplan.compiler.memory.footprint import Footprint
from shardplan.compiler.memory.replay import Segment, defers_reduction, reshards
from shardplan.compiler.memory.sections import Section
from shardplan.compiler.search.option import speed_model
from shardplan.compiler.search.pipeline_speed import only_passes

NANOSECONDS = 10**9
"""Times are whole numbers of them, so that equal stages have exactly equal sums."""


class Held(NamedTuple):
    """Bytes for the whole step, and for each forward pass in flight."""

    lasting: float
    saved: float
    saved_selectively: float
    saved_checkpointed: float


class Times(NamedTuple):
    """Of a step's passes. Where the spec fixes the checkpointing, all three are the same."""

    plain: float
    selective: float
    checkpointed: float


class RankCost(NamedTuple):
    """The lower one is the better."""

    overflow: float
    """The bytes that are too many, however much is recomputed."""
    time: float
    need: float
    """The bytes with no more recomputed than the spec asks for."""


def _kept(estimator: Estimator, section: Section, settings: Settings) -> tuple[int | None, int | None, int | None]:
    """`Segment.kept` for each field of `Times`."""
    costly = estimator.sizes(section, estimator.batches(settings)).costly
    asked = estimator.job.spec.train.activation_checkpointing if section.is_block else False
    if asked == "auto":
        return None, costly, 0
    kept = costly if asked == "selective" else 0 if asked else None
    return kept, kept, kept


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


def saved_bytes(estimator: Estimator, section: Section, settings: Settings) -> list[int]:
    """For each field of `Times`."""
    sizes = estimator.sizes(section, estimator.batches(settings))
    return [Segment(section, sizes, 1, kept).saved for kept in _kept(estimator, section, settings)]


def working_bytes(estimator: Estimator, section: Section, settings: Settings) -> int:
    """What the section needs only while it runs, beyond the most that it may have saved."""
    sizes = estimator.sizes(section, estimator.batches(settings))
    peak = max(map(sum, (sizes.forward, *sizes.backward))) - saved_bytes(estimator, section, settings)[-1]
    if not section.has_backward:
        peak = 0
    for unit in section.all_units:
        peak += 0 if defers_reduction(unit, settings) else unit.reduced
        peak += unit.weights if reshards(unit, settings) else 0
    return peak


def times_of(whole: Estimator, alone: Footprint, settings: Settings) -> Times:
    """`alone` has one section."""
    model = speed_model(Estimator(whole.job, only_passes(alone, settings), whole))
    ways = _kept(whole, alone.sections[0], settings)
    seconds = {
        kept: model.seconds(replace(settings, checkpointed_blocks=int(kept == 0), selective_blocks=int(bool(kept))))
        for kept in set(ways)
    }
    return Times(*(round(seconds[kept] * NANOSECONDS) for kept in ways))


def rank_cost(held: Held, times: Times, room: float, offloads: bool) -> RankCost:
    """With just enough recomputed to stay within `room`. Here `held` counts all the forward passes in flight."""
    excess = held.lasting + held.saved - room
    by_selective, by_whole = held.saved - held.saved_selectively, held.saved - held.saved_checkpointed
    if excess <= 0:
        time = times.plain
    elif excess >= by_whole:
        time = times.checkpointed
    else:
        time = times.plain + (times.checkpointed - times.plain) * excess / by_whole
        if excess < by_selective:
            time = min(time, times.plain + (times.selective - times.plain) * excess / by_selective)
        else:
            share = (excess - by_selective) / (by_whole - by_selective)
            time = min(time, times.selective + (times.checkpointed - times.selective) * share)
    overflow = max(excess - (held.saved if offloads else by_whole), 0)
    return RankCost(overflow, time, excess + room)


def _running_sums(rows: Sequence[Sequence[float]]) -> list[tuple[float, ...]]:
    return list(zip(*(accumulate(column, initial=0) for column in zip(*rows, strict=True)), strict=True))


class SectionCosts:
    """Of all the sections in order, under one choice of settings."""

    def __init__(self, whole: Estimator, alone: Sequence[Footprint], settings: Settings) -> None:
        """`alone` has a footprint for each section."""
        rows, working = {}, {}
        for footprint in dict.fromkeys(alone):
            (section,) = footprint.sections
            held = Held(lasting_bytes(footprint, settings), *saved_bytes(whole, section, settings))
            rows[footprint] = (*held, *times_of(whole, footprint, settings))
            working[footprint] = working_bytes(whole, section, settings)
        self._sums = _running_sums([rows[each] for each in alone])
        self._working = [working[each] for each in alone]
        self._whole_state = whole.sizes(whole.footprint.sections[-1], whole.batches(settings)).whole_state

    @property
    def time_until(self) -> list[float]:
        """For each section, the plain time of those before it. The last entry is that of all."""
        return [row[len(Held._fields)] for row in self._sums]

    def plain_seconds(self, stages: Sequence[range]) -> float:
        column = len(Held._fields)
        return sum(self._sums[each.stop][column] - self._sums[each.start][column] for each in stages) / NANOSECONDS

    def of(self, stages: Sequence[range], in_flight: Sequence[int]) -> tuple[Held, Times]:
        """Of a rank with these stages, and so many forward passes in flight for each."""
        lasting: float = max(max(self._working[each.start : each.stop]) for each in stages)
        saved, times = [0.0] * 3, [0.0] * 3
        for stage, count in zip(stages, in_flight, strict=True):
            row = list(map(operator.sub, self._sums[stage.stop], self._sums[stage.start]))
            lasting += row[0] + count * self._whole_state
            for way in range(3):
                saved[way] += count * row[1 + way]
                times[way] += row[4 + way]
        return Held(lasting, *saved), Times(*times)
