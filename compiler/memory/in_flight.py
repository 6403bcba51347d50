"""What a pipeline rank has under way at the turning points of its schedule. Its stages are numbered from 0 here."""

from functools import lru_cache
from typing import NamedTuple

from shardplan.schemas.plan.pipeline import PipelineSchedule


class StageProgress(NamedTuple):
    in_flight: int
    """Forward passes whose backward pass has not ended."""
    has_gradients: bool
    is_finished: bool
    ran_forward_last: bool


class BackwardStart(NamedTuple):
    """The start of a backward pass."""

    stage: int
    is_last: bool
    """Whether that is the stage's last one."""
    progress: tuple[StageProgress, ...]


def _passes(schedule: PipelineSchedule, places: int, order: int) -> int:
    """How many of the first `places` are taken by the stage that has this place in each round's order."""
    rounds, rest = divmod(places, schedule.ranks * schedule.stages_per_rank)
    in_last_round = min(max(rest - order * schedule.ranks, 0), schedule.ranks)
    return min(rounds * schedule.ranks + in_last_round, schedule.micro_batches)


def _place(schedule: PipelineSchedule, micro_batch: int, order: int) -> int:
    rounds, rest = divmod(micro_batch, schedule.ranks)
    return (rounds * schedule.stages_per_rank + order) * schedule.ranks + rest


def _progress(schedule: PipelineSchedule, warm_up: int, place: int, stage: int) -> StageProgress:
    """Before the backward pass at `place`. The forward passes are `warm_up` places ahead."""
    backward_order = schedule.stages_per_rank - 1 - stage
    forwards, backwards = _passes(schedule, place + warm_up + 1, stage), _passes(schedule, place, backward_order)
    last_forward = _place(schedule, forwards - 1, stage) - warm_up
    ran_forward_last = not backwards or last_forward > _place(schedule, backwards - 1, backward_order)
    return StageProgress(forwards - backwards, backwards > 0, backwards == schedule.micro_batches, ran_forward_last)


def after_warm_up(schedule: PipelineSchedule, rank: int) -> list[int]:
    """The forward passes in flight for each stage, when the rank's first backward pass starts."""
    return [_passes(schedule, schedule.warm_up(rank) + 1, stage) for stage in range(schedule.stages_per_rank)]


@lru_cache(maxsize=4096)
def backward_starts(schedule: PipelineSchedule, rank: int) -> tuple[BackwardStart, ...]:
    """Memory changes linearly while neither direction moves on to another stage, so its peak is at one of these."""
    ranks, stages, count = schedule
    warm_up = schedule.warm_up(rank)
    # From the second round on every stage has its gradients, and the rounds repeat until the forward passes run out.
    starts = {0, ranks, schedule.places - ranks}
    offsets = {0, 1, ranks - 1, (ranks - 1 - warm_up) % ranks, (count - 1) % ranks, (count - 1 - warm_up) % ranks}
    micro_batches = sorted({start + offset for start in starts for offset in offsets if start + offset < count})
    found = []
    for stage in reversed(range(stages)):
        for micro_batch in micro_batches:
            place = _place(schedule, micro_batch, stages - 1 - stage)
            progress = tuple([_progress(schedule, warm_up, place, each) for each in range(stages)])
            found.append(BackwardStart(stage, micro_batch == count - 1, progress))
    return tuple(dict.fromkeys(found))
