"""One point of the search on a mesh with a pipeline: a split into stages, and an option for each rank."""

from dataclasses import dataclass, replace
from functools import cached_property

from shardplan.compiler.job import Job, Settings
from shardplan.compiler.memory.pipeline import PipelineMemory
from shardplan.compiler.search.option import Option, speed_model
from shardplan.compiler.search.pipeline_speed import RankTime, Sends, bubble_seconds, busy_and_idle
from shardplan.compiler.search.speed import rounded
from shardplan.schemas.mesh import Parallel
from shardplan.schemas.plan.estimates import Memory, Speed, Traffic
from shardplan.schemas.plan.pipeline import PipelineSchedule


def _share_of(traffic: Traffic, ranks: int) -> Traffic:
    return Traffic(
        **traffic.fields_except("calls", "sent_bytes", "seconds"),
        calls=max(round(traffic.calls / ranks), 1),
        sent_bytes=traffic.sent_bytes // ranks,
        seconds=rounded(traffic.seconds / ranks),
    )


@dataclass(frozen=True)
class PipelineOption:
    """The ranks' options differ only in what they recompute and offload."""

    stages: tuple[int, ...]
    """The number of blocks in each."""
    ranks: tuple[Option, ...]
    once_a_step: tuple[float, ...]
    """For each rank, the seconds outside its passes."""
    estimates: PipelineMemory

    @property
    def job(self) -> Job:
        return self.ranks[0].job

    @property
    def parallel(self) -> Parallel:
        return self.ranks[0].parallel

    @property
    def spare_share(self) -> float:
        return self.ranks[0].spare_share

    @property
    def is_tight(self) -> bool:
        return self.ranks[0].is_tight

    @property
    def room(self) -> int:
        return min(rank.room for rank in self.ranks)

    @property
    def tensor_bytes(self) -> int:
        return max(rank.tensor_bytes for rank in self.ranks)

    @property
    def fits(self) -> bool:
        return all(rank.fits for rank in self.ranks)

    @cached_property
    def settings(self) -> Settings:
        """With the blocks of all ranks counted together."""
        return replace(
            self.ranks[0].settings,
            checkpointed_blocks=sum(rank.settings.checkpointed_blocks for rank in self.ranks),
            selective_blocks=sum(rank.settings.selective_blocks for rank in self.ranks),
            offloads_activations=any(rank.settings.offloads_activations for rank in self.ranks),
        )

    @property
    def schedule(self) -> PipelineSchedule:
        count = self.estimates.whole.batches(self.settings).count
        return PipelineSchedule(len(self.ranks), len(self.stages) // len(self.ranks), count)

    @cached_property
    def _times(self) -> list[RankTime]:
        pairs = zip(self.ranks, self.once_a_step, strict=True)
        return [RankTime(rank.seconds, rank.seconds - once) for rank, once in pairs]

    @cached_property
    def seconds(self) -> float:
        sends = Sends(self.estimates.whole).seconds(self.schedule, self.settings)
        return busy_and_idle(self.schedule, self._times) + sends

    @property
    def bubble_share(self) -> float:
        return bubble_seconds(self.schedule, self._times) / self.seconds

    def memory(self, job: Job | None = None) -> Memory:
        """Of the rank that needs most. `job` may have other kernels."""
        estimators = [rank.estimator for rank in self.ranks]
        if job:
            estimates = PipelineMemory(job, self.estimates.footprints)
            estimators = [estimates.rank(self.stages, rank) for rank in range(len(self.ranks))]
        each_rank = [each.memory(rank.settings) for each, rank in zip(estimators, self.ranks, strict=True)]
        place = max(range(len(each_rank)), key=lambda rank: each_rank[rank].needed_bytes)
        host = max((each.host for each in each_rank), key=lambda each: each.peak_bytes)
        return Memory(**each_rank[place].fields_except("host", "pipeline_rank"), host=host, pipeline_rank=place)

    def speed(self) -> Speed:
        ranks, schedule = len(self.ranks), self.schedule
        whole = speed_model(self.estimates.whole).speed(self.settings)
        sends = Sends(self.estimates.whole).traffic(schedule, self.settings)
        return Speed(
            **whole.fields_except("step_seconds", "compute_seconds", "traffic", "bubble_seconds"),
            step_seconds=rounded(self.seconds),
            compute_seconds=rounded(whole.compute_seconds / ranks),
            traffic=(*(_share_of(each, ranks) for each in whole.traffic), sends),
            bubble_seconds=rounded(bubble_seconds(schedule, self._times)),
        )


AnyOption = Option | PipelineOption
