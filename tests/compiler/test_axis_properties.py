"""What holds of every split of a row, of its heads, of the blocks and of a schedule."""

from collections import Counter

from hypothesis import given, seed, settings
from hypothesis import strategies as st

from shardplan.compiler.memory.in_flight import after_warm_up, backward_starts
from shardplan.compiler.network import called_blocks
from shardplan.runtime.compat.pipelining import actions_by_rank
from shardplan.schemas.mesh import DENSE_VIEW, EXPERT_VIEW, Axis, view_of
from shardplan.schemas.plan.context import HeadSplit, TokenSplit
from shardplan.schemas.plan.pipeline import PipelineSchedule
from tests.compiler.job_strategies import for_every_job


@seed(0)
@given(st.integers(0, 200), st.integers(1, 9), st.integers(0, 3))
def test_context_shares_cover_each_token_once(tokens, ranks, least_padding):
    split = TokenSplit(tokens, ranks, least_padding)
    shares = [split.tokens_of(rank) for rank in range(ranks)]
    assert [token for share in shares for token in share] == list(range(tokens))
    assert all(len(share) + least_padding <= split.width for share in shares)


@seed(0)
@given(st.integers(1, 12), st.integers(1, 8), st.integers(1, 16))
def test_each_query_head_meets_its_own_key_head(key_heads, group, ranks):
    split = HeadSplit(key_heads * group, key_heads, ranks)
    queries, keys = split.query_order(), split.key_order()
    assert queries[: split.heads] == list(range(split.heads))
    assert (len(queries), len(keys)) == (ranks * split.local_heads, ranks * split.local_key_heads)
    local_group, left_over = divmod(split.local_heads, split.local_key_heads)
    assert not left_over
    assert all(keys[place // local_group] == head // group for place, head in enumerate(queries))


@for_every_job
def test_stages_cover_each_block_once_and_in_order(job):
    layout = job.plan.layout
    assert (layout.pipeline is not None) == (layout.mesh.pipeline > 1)
    if layout.pipeline:
        assert tuple(block for stage in layout.pipeline.stages for block in stage) == called_blocks(job.lock.graph)
        assert len(layout.pipeline.stages) % layout.mesh.pipeline == 0
        assert 1 <= layout.pipeline.micro_batches <= job.plan.speed.micro_batches


def summed_along(axis, parts, mesh):
    """Each rank's parts after an all-reduce."""
    others = [each for each in view_of(axis) if each != axis]
    groups = [tuple(map(mesh.coordinates(rank).get, others)) for rank in range(mesh.devices)]
    sums = {group: Counter() for group in groups}
    for group, own in zip(groups, parts, strict=True):
        sums[group] += own
    return [sums[group] for group in groups]


@for_every_job
def test_each_gradient_is_summed_exactly_once(job):
    """A part is what one stage computes from one share of the tokens."""
    layout, mesh = job.plan.layout, job.plan.layout.mesh
    units, stages = {unit.name: unit.axes for unit in layout.units}, layout.stages_by_parameter()
    trained = (each for each in layout.parameters if each.trainable)
    for is_expert, axes, holders in {
        (
            any(split.axis == Axis.EXPERT for split in each.splits),
            (*units.get(each.unit, ()), *each.summed_over),
            frozenset(stage % mesh.pipeline for stage in stages[each.name]),
        )
        for each in trained
    }:
        # An expert gets tokens from its whole expert group. Along the tensor axis, the ranks see the same ones.
        same_tokens = Axis.EXPERT if is_expert else Axis.TENSOR
        view = [axis for axis in (EXPERT_VIEW if is_expert else DENSE_VIEW) if axis != same_tokens]
        places = [mesh.coordinates(rank) for rank in range(mesh.devices)]
        parts = [Counter([tuple(map(each.get, view))] * (each[Axis.PIPELINE] in holders)) for each in places]
        all_parts = Counter({part for own in parts for part in own})
        for axis in axes:
            if axis != Axis.TENSOR:
                parts = summed_along(axis, parts, mesh)
        assert all(own == all_parts for own, each in zip(parts, places, strict=True) if each[Axis.PIPELINE] in holders)


def in_flight_at_each_backward_pass(schedule, rank):
    """As the runtime orders the passes: the local stage, and what each local stage has in flight."""
    in_flight = [0] * schedule.stages_per_rank
    for work, stage, _ in actions_by_rank(schedule, has_backward=True)[rank]:
        if work == "backward":
            yield stage // schedule.ranks, tuple(in_flight)
        in_flight[stage // schedule.ranks] += {"forward": 1, "backward": -1}.get(work, 0)


@seed(0)
@settings(max_examples=60)
@given(st.integers(2, 5), st.integers(1, 20), st.lists(st.integers(0, 9), min_size=1, max_size=4))
def test_the_estimates_turns_have_the_fullest_moment_of_the_schedule(ranks, micro_batches, sizes):
    schedule = PipelineSchedule(ranks, len(sizes), micro_batches)

    def fullest(moments):
        return max(sum(size * count for size, count in zip(sizes, counts, strict=True)) for _, counts in moments)

    for rank in range(ranks):
        run = list(in_flight_at_each_backward_pass(schedule, rank))
        estimated = [
            (start.stage, tuple(each.in_flight for each in start.progress)) for start in backward_starts(schedule, rank)
        ]
        assert set(estimated) <= set(run)
        assert fullest(estimated) == fullest(run)
        assert tuple(after_warm_up(schedule, rank)) == run[0][1]
