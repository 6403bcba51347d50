import re

import pytest
from hypothesis import strategies as st

from shardplan import compile_plan, verify_plan
from shardplan.compiler.compile import resolve_job, resolver
from shardplan.compiler.job import Settings
from shardplan.compiler.memory.activations import activations_of
from shardplan.compiler.memory.estimate import Estimator, room_for_tensors
from shardplan.compiler.memory.footprint import Footprints
from shardplan.compiler.search.fitting import fewest_devices
from shardplan.compiler.search.listing import fastest
from shardplan.compiler.search.ranking import SPARE_SHARE
from shardplan.compiler.search.space import is_wider
from shardplan.schemas.spec import Cluster, Spec
from tests.compiler.graphs import decoder
from tests.compiler.job_strategies import jobs
from tests.compiler.short_runs import for_all

LARGE = decoder(layers=32, hidden=4096, heads=32, kv_heads=8, head_dim=128, width=22000, vocab=64000)


def pinned(job, candidate):
    """The job that compiles to this candidate."""
    return job.changed(
        parallel=candidate.parallel.model_dump(),
        sharding={"keep_gathered": candidate.keep_gathered, "defer_reduction": candidate.defer_reduction},
        train={"micro_batch_tokens": candidate.micro_batch_tokens},
    )


def spec_on(nodes=1, devices=8, length=2048, **sections):
    cluster = {"nodes": nodes, "devices_per_node": devices, "device": "h100-80gb"} | sections.pop("cluster", {})
    data = {"path": "data", "max_length": length}
    return Spec.model_validate({"model": {"source": "model"}, "cluster": cluster, "data": data} | sections)


@for_all(30, job=jobs(), share=st.sampled_from([0.4, 0.8, 10]))
def test_every_layout_that_search_returns_compiles_to_what_it_promised(job, share):
    job = job.changed(parallel="auto").with_room_for(share)
    found = fastest(resolve_job(job.spec, job.lock).unwrap(), resolver(job.lock), count=4)
    assert found or share < 1
    is_tight = ["memory to spare" in each.reason for each in found]
    assert is_tight == sorted(is_tight)
    for wider in (False, True):
        alike = [each for each in found if is_wider(each.parallel) == wider]
        order = [("memory to spare" in each.reason, each.speed.step_seconds) for each in alike]
        assert order == sorted(order)  # those that fill a GPU come last
    for candidate in found:
        plan = pinned(job, candidate).plan
        assert verify_plan(plan) == ()
        assert (plan.memory, plan.speed) == (candidate.memory, candidate.speed)
        assert len(plan.layout.checkpointed) == candidate.checkpointed_blocks
        assert plan.memory.needed_bytes <= plan.cluster.memory_bytes
    if found:
        assert job.plan.memory == found[0].memory


def test_only_as_many_blocks_as_needed_are_checkpointed():
    spec = spec_on(length=16384, parallel={"shard": 8})
    plan, job = compile_plan(spec, LARGE).unwrap(), resolve_job(spec, LARGE).unwrap()
    count, estimator = len(plan.layout.checkpointed), Estimator(job, Footprints(job, plan.layout).whole)
    assert 0 < count < 32
    assert plan.layout.checkpointed == LARGE.graph.blocks[:count]
    fewer, chosen = (estimator.tensor_bytes(Settings(plan.micro_batch_tokens, each)) for each in (count - 1, count))
    assert chosen <= room_for_tensors(plan.cluster) * (1 - SPARE_SHARE) < fewer


def test_spare_memory_is_spent_only_where_the_spec_leaves_it_open():
    def units(**sections):
        train = {"batch_size": 256, "micro_batch_tokens": 2048}
        plan = compile_plan(spec_on(train=train, parallel={"shard": 8}, **sections), LARGE).unwrap()
        return {
            (unit.reshard_after_forward, unit.defer_reduction) for unit in plan.layout.units if "layers" in unit.name
        }

    free = {"keep_gathered": "auto", "defer_reduction": "auto"}
    assert units() == {(True, False)}
    assert units(sharding=free, cluster={"device": "h200"}) == {(False, True)}
    assert units(sharding=free, cluster={"memory_gib": 60}) == {(False, False)}
    assert units(sharding=free, cluster={"memory_gib": 28}) == {(True, False)}


def test_deferring_the_reduction_costs_whole_gradients():
    def peak(defer):
        train = {"batch_size": 64, "micro_batch_tokens": 512, "activation_checkpointing": True}
        spec = spec_on(2, length=512, parallel={"shard": 16}, train=train, sharding={"defer_reduction": defer})
        return compile_plan(spec, LARGE).unwrap().memory.peak_bytes

    parameters = sum(each.elements for each in LARGE.graph.parameters)
    assert peak(True) - peak(False) == pytest.approx((4 + 2) * parameters, rel=0.15)


@pytest.mark.parametrize(
    ("spec", "hint", "fixed"),
    [
        (
            spec_on(length=32768, parallel={"shard": 8}, train={"activation_checkpointing": False}),
            "train.activation_checkpointing: auto",
            spec_on(length=32768, parallel={"shard": 8}),
        ),
        (spec_on(parallel={"replicate": 8}), "it fits with parallel: {", spec_on()),
        (spec_on(devices=1), "cluster.devices_per_node: 2", spec_on(devices=2)),
        (spec_on(devices=1), "sharding.cpu_offload: true", spec_on(devices=1, sharding={"cpu_offload": True})),
    ],
)
def test_a_job_that_does_not_fit_is_told_a_change_that_does(spec, hint, fixed):
    traced = LARGE.model_copy(update={"graph": LARGE.graph.model_copy(update={"activations": _as_traced()})})
    (found,) = (each for each in compile_plan(spec, traced).failure() if each.severity == "error")
    assert found.code == "does-not-fit"
    assert hint in found.hint
    assert compile_plan(fixed, traced).unwrap().memory.needed_bytes <= 79.1 * 2**30


def _as_traced():
    return activations_of(resolve_job(spec_on(), LARGE).unwrap())


def test_a_guess_that_does_not_fit_is_only_a_warning():
    spec = spec_on(
        length=4096, parallel={"shard": 8}, train={"activation_checkpointing": False, "micro_batch_tokens": 2**14}
    )
    assert [found.code for found in compile_plan(spec, LARGE).unwrap().diagnostics] == ["may-not-fit"]


def test_offloaded_state_must_fit_the_host():
    spec = spec_on(devices=2, sharding={"cpu_offload": True}, cluster={"host_memory_gib": 64})
    (found,) = compile_plan(spec, LARGE).failure()
    parameters = sum(each.elements for each in LARGE.graph.parameters)
    assert found.code == "host-does-not-fit"
    assert float(re.search(r"needs ([\d.]+) GiB", found.message)[1]) == pytest.approx(16 * parameters / 2**30, rel=0.05)


@pytest.mark.parametrize(("nodes", "grows"), [(1, "devices_per_node"), (2, "nodes")])
def test_the_fewest_devices_fit_and_one_fewer_does_not(nodes, grows):
    def fits(cluster):
        job = resolve_job(spec.model_copy(update={"cluster": cluster}), LARGE).unwrap()
        return bool(fastest(job, resolver(LARGE), count=1))

    spec = spec_on(nodes, devices=1, cluster={"device": "l4"})
    cluster = fewest_devices(resolve_job(spec, LARGE).unwrap(), resolver(LARGE))
    assert fits(cluster)
    assert cluster.devices == getattr(cluster, grows)
    assert not fits(Cluster(**{grows: cluster.devices - 1}, device="l4"))


def test_a_slow_network_keeps_shards_inside_the_node():
    train = {"batch_size": 512, "micro_batch_tokens": 2048}
    plan = compile_plan(
        spec_on(8, train=train, cluster={"network_gbps": 25}, sharding={"defer_reduction": False}), LARGE
    ).unwrap()
    assert {each.axis for each in plan.speed.traffic if each.crosses_nodes} == {"replicate"}
