"""The memory of a pipeline's ranks. Each stage is replayed alone, and the schedule says what the others hold."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import NamedTuple

from shardplan.compiler.job import Job, Settings
from shardplan.compiler.memory.estimate import Estimator
from shardplan.compiler.memory.footprint import Footprint, Footprints
from shardplan.compiler.memory.in_flight import BackwardStart, backward_starts
from shardplan.compiler.memory.replay import Peak, Replayed, Segment, defers_reduction, reshards
from shardplan.compiler.memory.sections import STEM, TAIL
from shardplan.schemas.arithmetic import ceil_div
from shardplan.schemas.plan.pipeline import ROUNDS_TO_FILL, PipelineSchedule

# Hidden states and their gradients that have arrived early, or whose sending has not ended.
STATES_IN_TRANSIT = 2


def stage_sections(block_counts: Sequence[int]) -> list[range]:
    """The sections of each stage. The first also has the stem, and the last the tail."""
    *inner, end = accumulate(block_counts, initial=1)
    return [range(start, stop) for start, stop in pairwise([0, *inner[1:], end + 1])]


class _StageBytes(NamedTuple):
    replayed: list[Replayed]
    saved: int
    """On the device, by one forward pass."""
    passed_on: int
    """That pass's input and output, as far as `saved` lacks them."""
    pages: int
    gathered: int
    """The weights that a forward pass leaves all-gathered."""
    deferred: int
    """Those of them that a backward pass leaves too."""
    whole_state: int


def _passed_on(segments: Sequence[Segment]) -> int:
    first, last = segments[0], segments[-1]
    if not last.section.has_backward:
        return 0
    output = 0 if last.section.kind == TAIL else last.sizes.whole_state
    if first.section.kind == STEM or not first.section.has_backward:
        return output
    keeps_input = first.kept is not None or not first.sizes.unsaved_input
    is_counted = keeps_input and not first.is_offloaded and first.section.sequence_shards == 1
    return output + (0 if is_counted else first.sizes.whole_state)


class _Stage:
    def __init__(self, estimator: Estimator) -> None:
        self.estimator = estimator
        self._bytes: dict[Settings, _StageBytes] = {}

    def bytes_with(self, settings: Settings) -> _StageBytes:
        if settings not in self._bytes:
            segments, units = self.estimator.segments(settings), self.estimator.footprint.unit_counts
            self._bytes[settings] = _StageBytes(
                replayed=self.estimator.replayed(settings),
                saved=sum(each.saved * each.length for each in segments if not each.is_offloaded),
                passed_on=_passed_on(segments),
                pages=self.estimator.page_bytes(settings),
                gathered=sum(unit.weights * count for unit, count in units if not reshards(unit, settings)),
                deferred=sum(unit.weights * count for unit, count in units if defers_reduction(unit, settings)),
                whole_state=self.estimator.whole_state(settings),
            )
        return self._bytes[settings]


def _own_peak(start: BackwardStart, stage: _StageBytes) -> Peak:
    """That of the stage whose backward pass starts, as if it had no other micro-batch in flight."""
    has_gradients = start.progress[start.stage].has_gradients
    if not has_gradients and start.is_last:  # one micro-batch, though other data may make it two
        return max(each.peak for each in stage.replayed)
    if not has_gradients:
        return stage.replayed[0].peak
    return stage.replayed[-1 if start.is_last else 1].peak


def _peak_at(start: BackwardStart, stages: Sequence[_StageBytes]) -> Peak:
    own = stages[start.stage]
    _, when, gradients, buffers, activations = _own_peak(start, own)
    activations += STATES_IN_TRANSIT * own.whole_state - own.saved
    for index, (stage, progress) in enumerate(zip(stages, start.progress, strict=True)):
        activations += progress.in_flight * (stage.saved + stage.passed_on)
        if index == start.stage:
            continue
        if progress.has_gradients:
            gradients += stage.replayed[-1 if progress.is_finished else 0].gradients
        if not progress.is_finished:
            buffers += stage.gathered if progress.ran_forward_last else stage.deferred
    return Peak(gradients + buffers + activations, when, gradients, buffers, activations)


class RankEstimator(Estimator):
    """Its settings count the rank's own blocks, from its first stage on."""

    def __init__(self, footprint: Footprint, whole: Estimator, rank: int, stages: Sequence[_Stage]) -> None:
        super().__init__(whole.job, footprint, whole)
        self._rank, self._stages = rank, stages

    def _with_own_settings(self, settings: Settings) -> Iterator[tuple[_Stage, Settings]]:
        checkpointed, selective = settings.checkpointed_blocks, settings.selective_blocks
        for stage in self._stages:
            blocks = stage.estimator.footprint.blocks
            whole = min(blocks, checkpointed)
            partly = min(blocks - whole, selective)
            checkpointed -= whole
            selective -= partly
            yield stage, replace(settings, checkpointed_blocks=whole, selective_blocks=partly)

    def _stage_bytes(self, settings: Settings) -> list[_StageBytes]:
        return [stage.bytes_with(own) for stage, own in self._with_own_settings(settings)]

    def _backward_starts(self, settings: Settings) -> tuple[BackwardStart, ...]:
        training, mesh, batches = self.job.training, self.footprint.mesh, self.batches(settings)
        count = batches.count
        if training.batch_tokens and not training.router_loss:  # a rank may get more than an even share
            count = max(count, ceil_div(training.largest_share(mesh.data_ranks), batches.tokens))
        if self.job.splits_conversations and not training.router_loss:  # a row may make any number of examples
            count = max(count, ROUNDS_TO_FILL * mesh.pipeline)
        return backward_starts(PipelineSchedule(mesh.pipeline, len(self._stages), count), self._rank)

    def segments(self, settings: Settings) -> list[Segment]:
        return [each for stage, own in self._with_own_settings(settings) for each in stage.estimator.segments(own)]

    def page_bytes(self, settings: Settings) -> int:
        if not settings.offloads_activations:
            return 0
        stages = self._stage_bytes(settings)
        # Each stage keeps the pages that it has made.
        most_in_flight = [
            max(start.progress[index].in_flight for start in self._backward_starts(settings))
            for index in range(len(stages))
        ]
        return sum(count * stage.pages for count, stage in zip(most_in_flight, stages, strict=True))

    def _peaks_of_passes(self, settings: Settings) -> Iterable[Peak]:
        stages = self._stage_bytes(settings)
        return (_peak_at(start, stages) for start in self._backward_starts(settings))

    def lower_bound(self, settings: Settings) -> int:
        """Interleaved stages need not all be gathered at one time."""
        gathered = (each.estimator.lower_bound(settings) - each.estimator.resident for each in self._stages)
        return self.resident + max(gathered)


class PipelineMemory:
    """For any split into stages on one mesh. Stages with the same kinds of block are replayed once."""

    def __init__(self, job: Job, footprints: Footprints) -> None:
        self.footprints = footprints
        self.whole = Estimator(job, footprints.whole)
        self._stages: dict[Footprint, _Stage] = {}

    def _stage(self, sections: range) -> _Stage:
        footprint = self.footprints.of(sections)
        if footprint not in self._stages:
            self._stages[footprint] = _Stage(Estimator(self.whole.job, footprint, self.whole))
        return self._stages[footprint]

    def rank(self, block_counts: Sequence[int], rank: int) -> RankEstimator:
        own = stage_sections(block_counts)[rank :: self.whole.footprint.mesh.pipeline]
        return RankEstimator(self.footprints.of(*own), self.whole, rank, [self._stage(each) for each in own])
