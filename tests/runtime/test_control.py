"""Coordination between ranks, also as it is set up for a large job."""

import os
from unittest import mock

import psutil
import pytest
import torch.distributed as dist

from shardplan.runtime.parallel import control
from shardplan.runtime.parallel.control import from_every_rank, largest, on_first_rank, rank_where


def connections():
    return sum(each.status == psutil.CONN_ESTABLISHED for each in psutil.Process().net_connections("tcp"))


@pytest.mark.ranks(4)
def test_every_rank_learns_the_largest_value_wherever_it_is():
    for holder in range(4):
        assert largest(2**40 if dist.get_rank() == holder else -1) == 2**40
        assert rank_where(dist.get_rank() == holder) == holder
    assert rank_where(False) is None


@pytest.mark.ranks(4)
@pytest.mark.parametrize(("most_ranks", "at_first", "after_a_ring"), [(4, 3, 3), (3, 0, 2)])
def test_ranks_of_a_large_job_connect_only_to_those_that_they_talk_to(most_ranks, at_first, after_a_ring):
    rank = dist.get_rank()
    largest(0)
    before, environment = connections(), dict(os.environ)
    largest(0)  # nobody connects until all have counted
    with mock.patch.object(control, "_MOST_RANKS_IN_FULL_MESH", most_ranks):
        group = control._gloo_group_for(dist.group.WORLD, f"test {most_ranks}")
    assert from_every_rank(lambda: connections() - before) == [at_first] * 4
    assert from_every_rank(lambda: rank, group) == [0, 1, 2, 3]
    assert from_every_rank(lambda: connections() - before) == [after_a_ring] * 4
    with mock.patch.object(control, "side_group", return_value=group):
        assert (largest(rank), on_first_rank(lambda: rank)) == (3, 0)
    assert dict(os.environ) == environment
