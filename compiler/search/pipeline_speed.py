"""What a pipeline adds to the time of its slowest rank: the bubble, and the sends between stages."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from shardplan.compiler.devices import hardware_of
from shardplan.compiler.job import Settings
from shardplan.compiler.memory.estimate import Estimator
from shardplan.compiler.memory.footprint import Footprint, StateBytes
from shardplan.compiler.memory.optimizer_step import OptimizerStep
from shardplan.compiler.memory.replay import defers_reduction
from shardplan.compiler.memory.sizes import UnitBytes
from shardplan.compiler.search.speed import rounded
from shardplan.schemas.mesh import Axis
from shardplan.schemas.plan.estimates import Traffic
from shardplan.schemas.plan.pipeline import PipelineSchedule


class RankTime(NamedTuple):
    """A rank's own work in one step."""

    seconds: float
    in_passes: float
    """The part that the other ranks depend on. The optimizer and deferred reductions run on all ranks at once."""


def _bubble(schedule: PipelineSchedule, slowest: RankTime, others: float) -> float:
    """The slowest rank waits while one micro-batch passes through a stage of each other rank, and at empty places."""
    empty_places = (schedule.stages_per_rank - 1) * (schedule.places - schedule.micro_batches)
    return (others + empty_places * slowest.in_passes) / (schedule.micro_batches * schedule.stages_per_rank)


def bubble_seconds(schedule: PipelineSchedule, times: Sequence[RankTime]) -> float:
    slowest = max(times)
    return _bubble(schedule, slowest, others=sum(each.in_passes for each in times) - slowest.in_passes)


def busy_and_idle(schedule: PipelineSchedule, times: Sequence[RankTime]) -> float:
    """A step's seconds, without the sends."""
    return max(times).seconds + bubble_seconds(schedule, times)


def evenly_split(schedule: PipelineSchedule, whole: RankTime) -> float:
    """`busy_and_idle`, if each rank had an equal part of this work."""
    share = RankTime(whole.seconds / schedule.ranks, whole.in_passes / schedule.ranks)
    return share.seconds + _bubble(schedule, share, others=whole.in_passes - share.in_passes)


def only_passes(footprint: Footprint, settings: Settings | None) -> Footprint:
    """Without what takes time only once a step. With no `settings`, without any of FSDP's work."""

    def remains(unit: UnitBytes) -> bool:
        return settings is not None and not defers_reduction(unit, settings)

    stripped = {
        section: replace(section, units=tuple(filter(remains, section.all_units)), experts_unit=None)
        for section, _ in footprint.section_counts
    }
    return replace(
        footprint,
        sections=tuple(map(stripped.__getitem__, footprint.sections)),
        outer_units=tuple(filter(remains, footprint.outer_units)),
        on_device=StateBytes(0, 0, 0),
        offloaded=StateBytes(0, 0, 0) if settings is None else footprint.offloaded,
        optimizer_step=OptimizerStep(0, 0, 0, ()),
    )


class Sends:
    """Hidden states go to the next stage and their gradients come back. Nothing is taken to hide either."""

    def __init__(self, whole: Estimator) -> None:
        cluster = whole.job.cluster
        self._whole, self._hardware = whole, hardware_of(cluster)
        self._crosses_nodes = cluster.nodes > 1  # the axis is the outermost
        self._bandwidth = self._hardware.network_bandwidth if self._crosses_nodes else self._hardware.link_bandwidth

    @cached_property
    def _tied_bytes(self) -> int:
        """The first and the last rank exchange these gradients once a step."""
        counts = self._whole.footprint.parameter_counts
        return sum(local.stored_bytes for local, _ in counts if Axis.PIPELINE in local.parameter.summed_over)

    def _message_bytes(self, settings: Settings) -> float:
        batches = self._whole.batches(settings)
        return self._whole.whole_state(settings) * min(batches.step_tokens / batches.count / batches.tokens, 1)

    def seconds(self, schedule: PipelineSchedule, settings: Settings) -> float:
        """The slowest rank's own sends, and those that fill and drain the pipeline."""
        messages = 2 * (schedule.micro_batches * schedule.stages_per_rank + schedule.ranks - 2)
        each = self._message_bytes(settings) / self._bandwidth + self._hardware.hop_seconds
        return messages * (each + self._hardware.call_seconds) + 2 * self._tied_bytes / self._bandwidth

    def traffic(self, schedule: PipelineSchedule, settings: Settings) -> Traffic:
        """The mean over the ranks."""
        boundaries = schedule.ranks * schedule.stages_per_rank - 1
        calls = 2 * boundaries * schedule.micro_batches / schedule.ranks
        sent = calls * self._message_bytes(settings) + 2 * self._tied_bytes / schedule.ranks
        return Traffic(
            axis=Axis.PIPELINE,
            collective="send",
            calls=round(calls),
            sent_bytes=round(sent),
            crosses_nodes=self._crosses_nodes,
            seconds=rounded(sent / self._bandwidth + calls * self._hardware.hop_seconds),
        )
