"""How `auto` weighs selective checkpointing, whole blocks and offloaded activations."""

from dataclasses import replace

import pytest

from shardplan import compile_plan
from shardplan.compiler.compile import resolve_job, resolver
from shardplan.compiler.job import Settings
from shardplan.compiler.memory.activations import activations_of
from shardplan.compiler.memory.estimate import Estimator, room_for_tensors
from shardplan.compiler.memory.footprint import Footprints
from shardplan.compiler.search.listing import fastest
from shardplan.compiler.search.option import speed_model
from shardplan.compiler.search.ranking import SPARE_SHARE
from shardplan.reports.facts import tables_of
from shardplan.schemas.base import GIB
from shardplan.schemas.graph.activations import Term
from tests.compiler.test_hints import with_graph
from tests.compiler.test_search import LARGE, spec_on

BLOCKS = LARGE.graph.blocks


def keeping(share):
    """The model with a trace in which that share of what a block saves is costly."""
    guess = activations_of(resolve_job(spec_on(), LARGE).unwrap())
    (trace,) = guess.traces
    (block,) = trace.blocks
    block = block.model_copy(update={"costly": (Term("", int(share * block.saved[0].linear)),)})
    traces = (trace.model_copy(update={"blocks": (block,)}),)
    return with_graph(LARGE, activations=guess.model_copy(update={"traces": traces}))


TRACED = keeping(0.4)


def spec_of(length, cluster=None, **train):
    return spec_on(length=length, parallel={"shard": 8}, cluster=cluster or {}, train={"batch_size": 8} | train)


def plan_of(length, lock=TRACED, **settings):
    return compile_plan(spec_of(length, **settings), lock).unwrap()


def errors_of(spec):
    return [each for each in compile_plan(spec, TRACED).failure() if each.severity == "error"]


def counts_of(plan):
    return len(plan.layout.checkpointed), len(plan.layout.selectively_checkpointed), len(plan.layout.offloaded)


@pytest.mark.parametrize("length", [4096, 12288, 16384, 32768, 49152])
def test_auto_is_as_fast_as_any_mix_that_fits(length):
    plan, job = plan_of(length), resolve_job(spec_of(length), TRACED).unwrap()
    estimator = Estimator(job, Footprints(job, plan.layout).whole)
    room, model = room_for_tensors(plan.cluster) * (1 - SPARE_SHARE), speed_model(estimator)
    mixes = (
        replace(Settings(length, whole), selective_blocks=selective)
        for whole in range(0, 33, 2)
        for selective in range(33 - whole, 0, -3)
    )
    best = min(model.seconds(each) for each in mixes if estimator.tensor_bytes(each) <= room)
    assert plan.memory.peak_bytes <= room
    assert plan.speed.step_seconds <= best * 1.001
    whole, selective, offloaded = counts_of(plan)
    assert (*plan.layout.checkpointed, *plan.layout.selectively_checkpointed) == BLOCKS[: whole + selective]
    assert not offloaded


def test_whole_blocks_are_recomputed_only_once_all_are_selective():
    assert counts_of(plan_of(4096)) == (0, 0, 0)
    whole, selective, _ = counts_of(plan_of(12288))
    assert whole == 0 < selective < 32
    whole, selective, _ = counts_of(plan_of(32768))
    assert 0 < whole == 32 - selective < 32


@pytest.mark.parametrize("lock", [keeping(0.95), LARGE], ids=["frees little", "not traced"])
def test_auto_is_not_selective_where_that_gains_nothing(lock):
    whole, selective, _ = counts_of(plan_of(12288, lock))
    assert selective == 0 < whole


def test_each_way_costs_time_frees_memory_and_keeps_the_job():
    ways = [(False, False), ("selective", False), (True, False), (True, True)]
    plans = [plan_of(4096, activation_checkpointing=each, activation_offload=offloads) for each, offloads in ways]
    assert list(map(counts_of, plans)) == [(0, 0, 0), (0, 32, 0), (32, 0, 0), (32, 0, 32)]
    activations = [plan.memory.at_peak.activation_bytes for plan in plans]
    seconds = [plan.speed.step_seconds for plan in plans]
    assert activations[0] > activations[1] > activations[2]
    assert seconds == sorted(set(seconds))
    assert len({plan.job_id for plan in plans}) == 1
    assert plans[3].memory.host.activation_bytes == 8 * 31 * 4096 * 4096 * 2
    assert plans[3].host_bytes - plans[2].host_bytes == plans[3].memory.host.activation_bytes


LONG = 114688


def test_offloading_is_the_last_resort_on_an_unknown_host():
    plan = plan_of(LONG)
    assert counts_of(plan) == (32, 0, 32)
    assert ("activation_offload", "on") in [(each.subject, each.choice) for each in plan.decisions]
    rows = {row[0]: row[1] for table in tables_of(plan) for row in table.rows if len(row) == 2}
    assert rows["blocks with offloaded activations"] == "31"
    assert "host, activations" in rows
    (error,) = errors_of(spec_of(LONG, activation_offload=False))
    assert "it fits with train.activation_offload: auto" in error.hint


def test_offloading_stays_within_the_host():
    needed = plan_of(LONG).host_bytes / GIB
    assert plan_of(LONG, cluster={"host_memory_gib": needed + 1}).layout.offloaded
    small = {"host_memory_gib": needed - 1}
    assert [each.code for each in errors_of(spec_of(LONG, small))] == ["does-not-fit"]
    (error,) = errors_of(spec_of(LONG, small, activation_offload=True))
    assert error.code == "host-does-not-fit"
    assert "of activations" in error.message


def test_a_slow_card_with_a_large_host_offloads_to_recompute_less():
    card = {"device": "l4", "memory_gib": 79}
    unknown, large = (plan_of(32768, cluster=card | host) for host in ({}, {"host_memory_gib": 4096}))
    assert unknown.layout.checkpointed
    assert not unknown.layout.offloaded
    assert large.layout.offloaded
    assert not large.layout.checkpointed
    assert large.speed.step_seconds < unknown.speed.step_seconds


def test_search_shows_both():
    def first(length):
        job = resolve_job(spec_of(length), TRACED).unwrap()
        return fastest(job, resolver(TRACED), count=1)[0]

    selective = first(12288)
    assert f"cheap operators of {selective.selective_blocks} of 32 blocks" in selective.reason
    offloading = first(LONG)
    assert offloading.offloads_activations
    assert "offloads activations" in offloading.reason


def test_a_cpu_offloads_only_when_asked_and_says_that_it_saves_nothing():
    cpu = {"device": "cpu", "host_memory_gib": 2048}
    plain, asked = (plan_of(2048, cluster=cpu, activation_offload=each) for each in ("auto", True))
    assert not plain.layout.offloaded
    assert asked.layout.offloaded == BLOCKS
    assert [(each.code, each.path) for each in asked.diagnostics] == [
        ("option-without-effect", "train.activation_offload")
    ]
    assert asked.memory.host.activation_bytes == 0
    assert asked.memory.peak_bytes >= plain.memory.peak_bytes
