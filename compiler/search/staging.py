"""The options on one mesh with a pipeline. Each is timed roughly, then balanced, and only then worked out in full."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

from shardplan.compiler.job import Job
from shardplan.compiler.memory.estimate import Estimator
from shardplan.compiler.memory.footprint import Footprint, Footprints
from shardplan.compiler.memory.pipeline import PipelineMemory, stage_sections
from shardplan.compiler.search.balancing import Balancer, BlockCounts
from shardplan.compiler.search.best_first import Lead
from shardplan.compiler.search.option import Option, speed_model
from shardplan.compiler.search.pipeline_option import PipelineOption
from shardplan.compiler.search.pipeline_speed import RankTime, Sends, busy_and_idle, evenly_split, only_passes
from shardplan.compiler.search.recomputing import Allowance, fitted, may_offload, smallest, with_least_recomputed
from shardplan.compiler.search.section_costs import (
    NANOSECONDS,
    Held,
    RankCost,
    SectionCosts,
    Times,
    lasting_bytes,
    rank_cost,
)
from shardplan.compiler.search.space import settings_to_try, stages_per_rank_to_try
from shardplan.compiler.search.speed import SpeedModel
from shardplan.schemas.mesh import Parallel
from shardplan.schemas.plan.pipeline import PipelineSchedule

# The rough costs may be too high by this share of a device's room, and of a step's time.
_MEMORY_DOUBT = 0.1
_TIME_DOUBT = 0.01


@dataclass(frozen=True)
class _Attempt:
    whole: Option
    """The whole model as if on one rank, with the settings that all ranks share."""
    schedule: PipelineSchedule
    offloads: bool


class StagedMesh:
    def __init__(self, job: Job, parallel: Parallel, footprints: Footprints) -> None:
        self._job, self._parallel, self._footprints = job, parallel, footprints
        self._estimates = PipelineMemory(job, footprints)
        self._sends = Sends(self._estimates.whole)
        self._models: dict[Footprint, SpeedModel] = {}
        self._section_costs = cache(lambda settings: SectionCosts(self._estimates.whole, footprints.alone, settings))

    @cached_property
    def _unsplit(self) -> list[Option]:
        whole = self._estimates.whole
        model, tried = speed_model(whole), settings_to_try(self._job, self._parallel)
        return [with_least_recomputed(Option(self._parallel, settings, whole, model)) for settings in tried]

    @cached_property
    def _without_fsdp(self) -> SpeedModel:
        whole = self._estimates.whole
        return speed_model(Estimator(self._job, only_passes(whole.footprint, None), whole))

    def _attempts(self, whole: Option, offloads: bool) -> Iterator[_Attempt]:
        ranks, count = self._parallel.pipeline, whole.estimator.batches(whole.settings).count
        for stages in stages_per_rank_to_try(self._job, ranks):
            yield _Attempt(whole, PipelineSchedule(ranks, stages, count), offloads and may_offload(self._job))

    def _lead(self, attempt: _Attempt, seconds: float, follow: Callable[[], Iterator[Lead | PipelineOption]]) -> Lead:
        sends = self._sends.seconds(attempt.schedule, attempt.whole.settings)
        return Lead(self._parallel, seconds * (1 - _TIME_DOUBT) + sends, follow)

    def leads(self, allowance: Allowance) -> Iterator[Lead]:
        """One for each choice of settings and schedule, timed with even stages and nothing recomputed."""
        ranks = self._parallel.pipeline
        for unsplit in self._unsplit:
            whole = replace(unsplit, spare_share=allowance.spare_share)
            if lasting_bytes(self._footprints.whole, whole.settings) > ranks * whole.room * (1 + _MEMORY_DOUBT):
                continue
            time = RankTime(unsplit.seconds, self._without_fsdp.seconds(whole.settings))
            for attempt in self._attempts(whole, allowance.offloads):
                yield self._lead(attempt, evenly_split(attempt.schedule, time), partial(self._balance, attempt))

    def _balancer(self, attempt: _Attempt) -> Balancer:
        cost_of = partial(rank_cost, room=attempt.whole.room, offloads=attempt.offloads)
        return Balancer(self._section_costs(attempt.whole.settings), attempt.schedule, cost_of)

    def _stages(self, balancer: Balancer) -> BlockCounts:
        return self._job.spec.sharding.pipeline_stages or balancer.balanced()

    def _smallest_stages(self, attempt: _Attempt) -> BlockCounts:
        def cost_of(held: Held, times: Times) -> RankCost:
            return rank_cost(held, times, room=0, offloads=attempt.offloads)

        return self._stages(Balancer(self._section_costs(attempt.whole.settings), attempt.schedule, cost_of))

    def _balance(self, attempt: _Attempt) -> Iterator[Lead]:
        balancer = self._balancer(attempt)
        stages = self._stages(balancer)
        costs = balancer.costs(stages)
        if max(costs).overflow > attempt.whole.room * _MEMORY_DOUBT:
            return
        in_passes = self._section_costs(attempt.whole.settings).time_until[-1] / NANOSECONDS
        once = (attempt.whole.seconds - in_passes) / len(costs)
        times = [RankTime(each.time / NANOSECONDS + once, each.time / NANOSECONDS) for each in costs]
        yield self._lead(attempt, busy_and_idle(attempt.schedule, times), partial(self._fit, attempt, stages))

    def _option(self, attempt: _Attempt, stages: BlockCounts) -> PipelineOption:
        """With as little recomputed as the spec allows."""
        sections, costs = stage_sections(stages), self._section_costs(attempt.whole.settings)
        ranks, once_a_step = [], []
        for rank in range(self._parallel.pipeline):
            estimator = self._estimates.rank(stages, rank)
            if estimator.footprint not in self._models:
                self._models[estimator.footprint] = speed_model(estimator)
            option = replace(attempt.whole, estimator=estimator, model=self._models[estimator.footprint])
            ranks.append(with_least_recomputed(option))
            in_passes = costs.plain_seconds(sections[rank :: self._parallel.pipeline])
            once_a_step.append(max(ranks[-1].seconds - in_passes, 0.0))
        return PipelineOption(stages, tuple(ranks), tuple(once_a_step), self._estimates)

    def _fitted(self, attempt: _Attempt, stages: BlockCounts) -> PipelineOption | None:
        option, ranks = self._option(attempt, stages), []
        for rank in option.ranks:
            if (found := fitted(rank, attempt.offloads)) is None:
                return None
            ranks.append(found)
        return replace(option, ranks=tuple(ranks))

    def _fit(self, attempt: _Attempt, stages: BlockCounts) -> Iterator[PipelineOption]:
        """Where the rough costs were too low, the split that needs least memory may fit all the same."""
        found = self._fitted(attempt, stages)
        if found is None and (smaller := self._smallest_stages(attempt)) != stages:
            found = self._fitted(attempt, smaller)
        if found:
            yield found

    def smallest(self) -> PipelineOption:
        whole = min(self._unsplit, key=lambda each: (each.settings.micro_batch_tokens, each.settings.keep_gathered))
        attempt = next(self._attempts(whole, offloads=True))
        option = self._option(attempt, self._smallest_stages(attempt))
        return replace(option, ranks=tuple(map(smallest, option.ranks)))
