"""Rough costs for each section of a pipeline. They add up, so that many splits into stages can be compared quickly."""

import operator
from collections.abc import Sequence
from itertools import accumulate

from shardplan.compiler.memory.estimate import Estimator
from shardplan.compiler.memory.footprint import Footprint
from shardplan.compiler.search.option import Option, speed_model
from shardplan.compiler.search.pipeline_speed import only_passes
from shardplan.compiler.search.rough_costs import Costs, Ways, lasting_bytes, saved_bytes, times_of, working_bytes

# Times are added up as whole numbers of these, so that equal stages have exactly equal sums.
_TICKS_IN_A_SECOND = 10**9

_Row = tuple[int, ...]
"""Lasting bytes, the saved bytes of each way to run, and the ticks of each."""
_PLAIN_TICKS = 4


def _row(whole: Option, alone: Footprint) -> _Row:
    estimator = Estimator(whole.job, only_passes(alone, whole.settings), whole.estimator)
    times = times_of(Option(whole.parallel, whole.settings, estimator, speed_model(estimator)))
    saved = saved_bytes(estimator, whole.settings)
    ticks = (round(seconds * _TICKS_IN_A_SECOND) for seconds in times)
    return (lasting_bytes(alone, whole.settings), *map(int, saved), *ticks)


class SectionCosts:
    def __init__(self, whole: Option, alone: Sequence[Footprint]) -> None:
        """`alone` has a footprint for each section, in order."""
        estimator, settings = whole.estimator, whole.settings
        rows = {footprint: _row(whole, footprint) for footprint in dict.fromkeys(alone)}
        working = {each: working_bytes(estimator, each.sections[0], settings) for each in rows}
        columns = zip(*map(rows.__getitem__, alone), strict=True)
        self._sums: list[_Row] = list(zip(*(accumulate(column, initial=0) for column in columns), strict=True))
        self._working = [working[each] for each in alone]
        self._whole_state = estimator.whole_state(settings)
        self.seconds_until = [row[_PLAIN_TICKS] / _TICKS_IN_A_SECOND for row in self._sums]
        """For each section, the plain time of the passes of those before it. The last entry is that of all."""

    def of(self, stages: Sequence[range], in_flight: Sequence[int]) -> Costs:
        """Of the passes of a rank with these stages, and so many forward passes in flight for each."""
        lasting = max(max(self._working[each.start : each.stop]) for each in stages)
        saved, ticks = [0, 0, 0], [0, 0, 0]
        for stage, count in zip(stages, in_flight, strict=True):
            own, *ways = map(operator.sub, self._sums[stage.stop], self._sums[stage.start])
            lasting += own + count * self._whole_state
            for way in range(3):
                saved[way] += count * ways[way]
                ticks[way] += ways[3 + way]
        return Costs(lasting, Ways(*saved), Ways(*(each / _TICKS_IN_A_SECOND for each in ticks)))
