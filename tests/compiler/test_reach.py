"""The jobs that the properties see reach the whole compiler. A new scheme or optimizer fails here until it is drawn."""

from typing import get_args

import pytest

from shardplan.compiler.devices import GPUS
from shardplan.schemas.graph.families import Family
from shardplan.schemas.graph.probe import AttentionKernel, Batching, FailedProbe, Probe
from shardplan.schemas.mesh import Axis
from shardplan.schemas.objectives import Objective
from shardplan.schemas.optimizers import Optimizer
from shardplan.schemas.precision import Precision
from shardplan.schemas.spec.adapters import Adapter
from tests.compiler.adapter_strategies import OPTIONS
from tests.compiler.job_strategies import for_every_job


def members(union):
    """The classes of an annotated union, whose members may be annotated too."""
    return {(get_args(member) or (member,))[0] for member in get_args(get_args(union)[0])}


@pytest.fixture(scope="module")
def jobs():
    seen = []

    @for_every_job
    def collect(job):
        assert job.plan
        seen.append(job)

    collect()
    return seen


def adapters_of(job):
    return [adapter for _, adapter in job.spec.adapters]


def device_kind(job):
    cluster = job.plan.cluster
    if cluster.device_type == "cpu":
        return "cpu"
    return "listed" if cluster.device in GPUS else "unlisted"


BOTH = {False, True}
# What is read from each job, and every value that it can have.
FEATURES = {
    "optimizer": (lambda job: type(job.plan.training.optimizer), members(Optimizer)),
    "objective": (lambda job: type(job.plan.objective), members(Objective)),
    "family": (lambda job: type(job.plan.model.family), members(Family)),
    "precision": (lambda job: job.plan.precision, set(get_args(Precision))),
    "init": (lambda job: job.plan.model.init, {"pretrained", "random"}),
    "device": (device_kind, {"cpu", "listed", "unlisted"}),
    "probe": (lambda job: type(job.lock.graph.probe), {Probe, FailedProbe, type(None)}),
    "batching": (lambda job: job.plan.forward.batching, set(get_args(Batching))),
    "attention": (lambda job: job.plan.forward.attention, set(get_args(AttentionKernel))),
    "several adapters": (lambda job: len(job.plan.adapters) > 1, BOTH),
    "several nodes": (lambda job: job.plan.cluster.nodes > 1, BOTH),
    "auto": (lambda job: job.spec.parallel == "auto", BOTH),
    "traced": (lambda job: job.plan.memory.traced, BOTH),
    "offload": (lambda job: job.plan.memory.host.offload_bytes > 0, BOTH),
    "checkpointing": (lambda job: bool(job.plan.layout.checkpointed), BOTH),
    "selective checkpointing": (lambda job: bool(job.plan.layout.selectively_checkpointed), BOTH),
    "offloaded activations": (lambda job: bool(job.plan.layout.offloaded), BOTH),
    "router loss": (lambda job: job.plan.training.router_loss is not None, BOTH),
}


@pytest.mark.parametrize("feature", FEATURES)
def test_plans_have_every_value_of(feature, jobs):
    read, values = FEATURES[feature]
    assert set(map(read, jobs)) == values


def test_plans_have_every_scheme(jobs):
    assert {type(adapter) for job in jobs for adapter in adapters_of(job)} == members(Adapter)


def test_every_option_of_every_scheme_can_be_drawn(jobs):
    for adapter in (adapter for job in jobs for adapter in adapters_of(job)):
        assert {"scheme", *OPTIONS[adapter.scheme]} == set(type(adapter).model_fields)


def test_plans_have_every_setting_of_every_optimizer(jobs):
    optimizers = [job.spec.train.optimizer for job in jobs]
    drawn = {(type(optimizer), name) for optimizer in optimizers for name in optimizer.model_fields_set}
    assert drawn == {(kind, name) for kind in members(Optimizer) for name in kind.model_fields}


def test_traced_and_guessed_estimates_each_meet_every_axis(jobs):
    drawn = {(job.plan.memory.traced, axis) for job in jobs for axis in job.plan.layout.mesh.used_axes}
    assert drawn == {(traced, axis) for traced in BOTH for axis in Axis if axis != Axis.SHARD_CONTEXT}
