"""The options on one mesh with a pipeline. Each is timed roughly, then balanced, and only then worked out in full."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

from shardplan.compiler.job import Job, Settings
from shardplan.compiler.memory.estimate import Estimator
from shardplan.compiler.memory.footprint import Footprint, Footprints
from shardplan.compiler.memory.pipeline import PipelineMemory, stage_sections
from shardplan.compiler.search.balancing import Balancer, BlockCounts
from shardplan.compiler.search.best_first import Lead
from shardplan.compiler.search.option import Option, speed_model
from shardplan.compiler.search.pipeline_option import PipelineOption
from shardplan.compiler.search.pipeline_speed import RankTime, Sends, busy_and_idle, only_passes
from shardplan.compiler.search.recomputing import Allowance, fitted, may_offload, smallest, with_least_recomputed
from shardplan.compiler.search.rough_costs import (
    MEMORY_DOUBT,
    BlockShares,
    WholeModel,
    largest_working_bytes,
    lasting_bytes,
    saved_bytes,
    times_of,
)
from shardplan.compiler.search.section_costs import SectionCosts
from shardplan.compiler.search.space import settings_to_try, stages_per_rank_to_try
from shardplan.compiler.search.speed import SpeedModel
from shardplan.schemas.mesh import Parallel
from shardplan.schemas.plan.pipeline import PipelineSchedule

# The rough times may be too long by this share.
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
        self._passes_models: dict[bool, SpeedModel] = {}
        self._section_costs: dict[Settings, SectionCosts] = {}

    @cached_property
    def _unsplit(self) -> list[Option]:
        whole = self._estimates.whole
        model, tried = speed_model(whole), settings_to_try(self._job, self._parallel)
        return [with_least_recomputed(Option(self._parallel, settings, whole, model)) for settings in tried]

    def _passes(self, settings: Settings) -> SpeedModel:
        """For the whole model, without what is done once a step."""
        whole, defers = self._estimates.whole, settings.defer_reduction
        if defers not in self._passes_models:
            footprint = only_passes(whole.footprint, settings)
            self._passes_models[defers] = speed_model(Estimator(self._job, footprint, whole))
        return self._passes_models[defers]

    def _attempts(self, whole: Option, offloads: bool) -> Iterator[_Attempt]:
        ranks, count = self._parallel.pipeline, whole.estimator.batches(whole.settings).count
        for stages in stages_per_rank_to_try(self._job, ranks, whole.estimator.footprint.blocks):
            yield _Attempt(whole, PipelineSchedule(ranks, stages, count), offloads and may_offload(self._job))

    def _lead(self, attempt: _Attempt, seconds: float, follow: Callable[[], Iterator[Lead | PipelineOption]]) -> Lead:
        sends = self._sends.seconds(attempt.schedule, attempt.whole.settings)
        return Lead(self._parallel, seconds * (1 - _TIME_DOUBT) + sends, follow)

    def leads(self, allowance: Allowance) -> Iterator[Lead]:
        """One for each choice of settings, with no bubble and nothing recomputed."""
        ranks = self._parallel.pipeline
        for unsplit in self._unsplit:
            whole = replace(unsplit, spare_share=allowance.spare_share)
            if lasting_bytes(self._footprints.whole, whole.settings) <= ranks * whole.room * (1 + MEMORY_DOUBT):
                yield Lead(self._parallel, unsplit.seconds / ranks, partial(self._schedule, whole, allowance.offloads))

    def _schedule(self, whole: Option, offloads: bool) -> Iterator[Lead]:
        estimator, settings = whole.estimator, whole.settings
        rough = WholeModel(
            shares=BlockShares.of(estimator.footprint),
            lasting=lasting_bytes(estimator.footprint, settings),
            working=largest_working_bytes(estimator, settings),
            saved=saved_bytes(estimator, settings),
        )
        for attempt in self._attempts(whole, offloads):
            if rough.may_fit(attempt.schedule, whole.room, attempt.offloads):
                once_a_step = whole.seconds - self._passes(settings).seconds(settings)
                seconds = rough.step_seconds(attempt.schedule, whole.room, times_of(whole), once_a_step)
                yield self._lead(attempt, seconds, partial(self._balance, attempt))

    def _sections(self, attempt: _Attempt) -> SectionCosts:
        settings = attempt.whole.settings
        if settings not in self._section_costs:
            self._section_costs[settings] = SectionCosts(attempt.whole, self._footprints.alone)
        return self._section_costs[settings]

    def _balancer(self, attempt: _Attempt, room: int) -> Balancer:
        return Balancer(self._sections(attempt), attempt.schedule, room, attempt.offloads)

    def _stages(self, balancer: Balancer) -> BlockCounts:
        return self._job.spec.sharding.pipeline_stages or balancer.balanced()

    def _smallest_stages(self, attempt: _Attempt) -> BlockCounts:
        return self._stages(self._balancer(attempt, room=0))

    def _balance(self, attempt: _Attempt) -> Iterator[Lead]:
        balancer = self._balancer(attempt, attempt.whole.room)
        stages = self._stages(balancer)
        rank_costs = balancer.rank_costs(stages)
        if max(rank_costs).overflow > attempt.whole.room * MEMORY_DOUBT:
            return
        once = (attempt.whole.seconds - self._sections(attempt).seconds_until[-1]) / len(rank_costs)
        times = [RankTime(each.seconds + once, each.seconds) for each in rank_costs]
        yield self._lead(attempt, busy_and_idle(attempt.schedule, times), partial(self._fit, attempt, stages))

    def _option(self, attempt: _Attempt, stages: BlockCounts) -> PipelineOption:
        """With as little recomputed as the spec allows."""
        sections, until = stage_sections(stages), self._sections(attempt).seconds_until
        ranks, once_a_step = [], []
        for rank in range(self._parallel.pipeline):
            estimator = self._estimates.rank(stages, rank)
            if estimator.footprint not in self._models:
                self._models[estimator.footprint] = speed_model(estimator)
            option = replace(attempt.whole, estimator=estimator, model=self._models[estimator.footprint])
            ranks.append(with_least_recomputed(option))
            in_passes = sum(until[each.stop] - until[each.start] for each in sections[rank :: self._parallel.pipeline])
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
