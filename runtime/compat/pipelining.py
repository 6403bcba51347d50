"""The order of a pipeline's work, from torch's own 1F1B and interleaved schedules.

torch's `PipelineStage` needs micro-batches of one shape, and packed ones differ. So only the order is taken from torch,
with its placing of sends and receives, which is what keeps the ranks from waiting for each other forever.
"""

from functools import lru_cache
from typing import Any, Literal, NamedTuple

from torch.distributed.pipelining import schedules

from shardplan.schemas.plan.pipeline import PipelineSchedule

Work = Literal["forward", "backward", "send_forward", "receive_forward", "send_backward", "receive_backward"]
_WORK: dict[str, Work] = {
    "FORWARD": "forward",
    "FULL_BACKWARD": "backward",
    "SEND_F": "send_forward",
    "RECV_F": "receive_forward",
    "SEND_B": "send_backward",
    "RECV_B": "receive_backward",
}


class Action(NamedTuple):
    work: Work
    stage: int
    micro_batch: int


def _passes_of(rank: int, schedule: PipelineSchedule) -> list[Any]:
    """The rank's forward and backward passes, with None wherever it waits."""
    ranks, local_stages = schedule.ranks, schedule.stages_per_rank
    passes = local_stages * schedule.places
    warm_up = min(schedule.warm_up(rank), passes)

    def forward_stage(index: int) -> int:
        return index // ranks % local_stages * ranks + rank

    def backward_stage(index: int) -> int:
        return (local_stages - 1 - (index - warm_up) // ranks % local_stages) * ranks + rank

    order: list[Any] = schedules._get_1f1b_rank_ops(
        local_stages, ranks, warm_up, passes - warm_up, warm_up, rank, forward_stage, backward_stage
    )
    return order


@lru_cache(maxsize=64)
def actions_by_rank(schedule: PipelineSchedule, has_backward: bool) -> dict[int, list[Action]]:
    def runs(action: Any) -> bool:
        is_wanted = has_backward or _WORK[action.computation_type.name] == "forward"
        return is_wanted and action.microbatch_index < schedule.micro_batches

    ranks = schedule.ranks
    passes: Any = {
        rank: [each if each and runs(each) else None for each in _passes_of(rank, schedule)] for rank in range(ranks)
    }
    ordered: Any = schedules._add_send_recv(passes, lambda stage: stage % ranks, ranks * schedule.stages_per_rank)
    return {
        rank: [Action(_WORK[each.computation_type.name], each.stage_index, each.microbatch_index) for each in actions]
        for rank, actions in ordered.items()
    }
