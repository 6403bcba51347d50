"""The order of a pipeline's work."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.pipelining import ScheduleInterleaved1F1B

from shardplan.runtime.compat.pipelining import actions_by_rank
from shardplan.schemas.plan.pipeline import PipelineSchedule

SCHEDULES = st.builds(PipelineSchedule, st.integers(2, 5), st.integers(1, 3), st.integers(1, 13))
_RECEIVED_AS = {"send_forward": ("receive_forward", 1), "send_backward": ("receive_backward", -1)}


@given(SCHEDULES, st.booleans())
def test_no_rank_hangs_even_if_each_send_waits_for_its_receive(schedule, has_backward):
    waiting = {rank: list(actions) for rank, actions in actions_by_rank(schedule, has_backward).items()}
    passes = []

    def advance(rank):
        work, stage, index = waiting[rank][0]
        if work in ("forward", "backward"):
            passes.append(waiting[rank].pop(0))
            return True
        if work not in _RECEIVED_AS:
            return False
        receive, step = _RECEIVED_AS[work]
        peer = waiting[(stage + step) % schedule.ranks]
        return peer[0] == (receive, stage + step, index) and bool(peer.pop(0) and waiting[rank].pop(0))

    while any(waiting.values()):
        assert any(advance(rank) for rank in waiting if waiting[rank])
    stages = range(schedule.ranks * schedule.stages_per_rank)
    expected = [("forward", stage) for stage in stages] + [("backward", stage) for stage in stages[::-1]] * has_backward
    for index in range(schedule.micro_batches):
        assert [(work, stage) for work, stage, each in passes if each == index] == expected


@given(SCHEDULES)
def test_the_estimate_knows_how_many_passes_are_in_flight(schedule):
    for rank, actions in actions_by_rank(schedule, True).items():
        alive, most = 0, 0
        for action in actions:
            alive += (action.work == "forward") - (action.work == "backward")
            most = max(most, alive)
        assert most <= schedule.in_flight(rank)
        assert most == schedule.in_flight(rank) or schedule.micro_batches % schedule.ranks


@pytest.mark.parametrize(("ranks", "stages_per_rank", "micro_batches"), [(2, 2, 4), (4, 3, 8)])
def test_the_interleaved_order_is_that_of_torchs_schedule(ranks, stages_per_rank, micro_batches):
    count = ranks * stages_per_rank
    stages = [
        SimpleNamespace(stage_index=index, num_stages=count, group_size=ranks, group_rank=0, submod=None)
        for index in range(0, count, ranks)
    ]
    theirs = ScheduleInterleaved1F1B(stages, micro_batches).pipeline_order
    for rank, actions in actions_by_rank(PipelineSchedule(ranks, stages_per_rank, micro_batches), True).items():
        ours = [f"{stage}{work[0].upper()}{index}" for work, stage, index in actions if "_" not in work]
        assert ours == [str(each) for each in theirs[rank] if each]
