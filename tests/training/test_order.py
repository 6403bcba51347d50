"""Which examples each step takes: mixtures, steps sized in tokens, and epochs."""

from dataclasses import dataclass
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardplan.compiler.job import micro_batches_of
from shardplan.compiler.passes.data import resolve_data
from shardplan.data import order as order_module
from shardplan.data.examples import StepBatch
from shardplan.data.mixture import interleave, whole_weights
from shardplan.data.order import Order
from shardplan.data.packing import assign_in_groups
from shardplan.schemas.mesh import Mesh, Parallel
from shardplan.schemas.plan.training import PlannedRouterLoss, Training
from shardplan.schemas.runs import Progress
from shardplan.schemas.spec.data import Data
from shardplan.training.passes import assign_within_budget

MAX_LENGTH = 12
LENGTHS = st.lists(st.integers(1, MAX_LENGTH), min_size=1, max_size=15)
WEIGHTS = st.integers(1, 20) | st.sampled_from([0.1, 0.7, 1 / 3, 2.5, 1e-3])


@dataclass
class Examples:
    by_source: list

    def __len__(self):
        return sum(self.source_sizes)

    @property
    def source_sizes(self):
        return list(map(len, self.by_source))

    @property
    def continued(self):
        return np.zeros(len(self), bool)

    @property
    def lengths(self):
        return np.concatenate(self.by_source)


def training_of(**settings):
    usual = {"max_length": MAX_LENGTH, "batch_size": None, "length": {"steps": 9}, "seed": 0, "router_loss": None}
    unused = {"optimizer": {}, "schedule": {}, "clip": {}, "keep_checkpoints": 1, "tensorboard": False}
    return Training(**usual | settings, **unused, checkpoint_every=None, eval_every=None)


def order_of(by_source, weights=None, shuffle=True, **settings):
    """The plan has no layout here, so the order cannot depend on one."""
    sources = [{"path": "a", "weight": weight} for weight in weights or [None] * len(by_source)]
    data = resolve_data(Data(sources=sources, shuffle=shuffle), ".")
    training = training_of(**(settings if "batch_tokens" in settings else {"batch_size": 4} | settings))
    return Order(SimpleNamespace(data=data, training=training), Examples(by_source))


def steps_of(order, done=None):
    done = done or Progress()
    cursor, steps = done.examples, []
    for _ in range(done.step, order.total_steps(done)):
        positions = order.step_at(cursor)
        steps.append(order.examples_at(positions))
        cursor = positions.stop
    return steps


@st.composite
def jobs(draw):
    by_source = draw(st.lists(LENGTHS, min_size=1, max_size=4))
    size = st.fixed_dictionaries({"batch_size": st.integers(1, 9)})
    tokens = st.fixed_dictionaries({"batch_tokens": st.integers(MAX_LENGTH, 90)})
    return {
        "by_source": by_source,
        "weights": draw(st.none() | st.tuples(*[st.none() | WEIGHTS] * len(by_source))),
        "shuffle": draw(st.booleans()),
        "seed": draw(st.sampled_from([0, 1, 2**40])),
        "length": draw(st.sampled_from([{"steps": 7}, {"epochs": 1}, {"epochs": 0.3}, {"epochs": 2.5}])),
        **draw(size | tokens),
    }


@pytest.mark.parametrize("seed", [0, 2**40 + 3])
@pytest.mark.parametrize(("sizes", "weights"), [([7], None), ([7], [3]), ([3, 4], None)])
def test_one_source_or_joined_sources_have_the_released_order(seed, sizes, weights):
    released = [np.random.RandomState([seed % 2**32, seed >> 32, epoch]).permutation(7) for epoch in range(3)]
    order = order_of([[1] * size for size in sizes], weights, seed=seed)
    assert order.examples_at(range(21)) == np.concatenate(released).tolist()


def test_weighted_sources_alternate_and_a_missing_weight_is_one():
    order = order_of([[1] * 5, [1] * 2], [3, None], shuffle=False, length={"epochs": 2})
    assert steps_of(order) == [[0, 1, 5, 2], [3, 4, 6, 0], [1, 2, 5, 3], [4, 0]]


@pytest.mark.parametrize(
    ("parts", "steps"), [(1, [10, 20]), (3, [4, 7, 10, 14, 17, 20]), (10, range(1, 21)), (2**62, range(1, 21))]
)
def test_the_parts_of_an_epoch_are_even_and_the_last_ends_with_it(parts, steps):
    order = order_of([[1] * 40], length={"epochs": 2})
    assert [step for step in range(1, 21) if order.completes_a_part(order.step_at(4 * step - 4), parts)] == list(steps)


@given(st.lists(WEIGHTS, min_size=2, max_size=8), st.sampled_from([0, 12345, 2**55]))
def test_every_prefix_has_nearly_the_exact_shares(weights, start):
    whole = whole_weights(weights)
    assert np.divide(whole, sum(whole)) == pytest.approx(np.divide(weights, sum(weights)), abs=1e-8)
    levels = (len(weights) - 1).bit_length()
    found = interleave(range(start, start + 60), whole)
    assert sorted(np.concatenate([indices for indices, _ in found])) == list(range(60))
    for (indices, turns), weight in zip(found, whole, strict=True):
        assert len(turns) == len(indices)
        for prefix in range(61):
            taken = turns.start + int((indices < prefix).sum())
            assert abs(taken - Fraction((start + prefix) * weight, sum(whole))) <= levels / 2


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 4)), min_size=2, max_size=4))
def test_a_source_repeats_no_example_before_it_has_given_them_all(sources):
    sizes, weights = zip(*sources, strict=True)
    stream = order_of([[1] * size for size in sizes], weights).examples_at(range(600))
    for first, size in zip(np.cumsum([0, *sizes]), sizes, strict=False):
        own = [example - first for example in stream if first <= example < first + size]
        passes = [tuple(own[start : start + size]) for start in range(0, len(own) - size + 1, size)]
        assert all(sorted(each) == list(range(size)) for each in passes)
        assert len(set(passes)) > 1 or size < 4


@given(jobs(), st.data())
def test_resuming_after_any_step_gives_the_same_steps(job, data):
    whole = steps_of(order_of(**job))
    step = data.draw(st.integers(0, len(whole)))
    done = Progress(step=step, examples=sum(map(len, whole[:step])))
    assert steps_of(order_of(**job), done) == whole[step:]
    assert not order_of(**job).is_past_the_end(done)


@given(jobs(), st.sampled_from([1, 5, 2**18]))
def test_steps_take_the_stream_in_turn_and_as_much_as_fits(job, scanned_at_once):
    lengths = Examples(job["by_source"]).lengths
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(order_module, "_SCANNED_AT_ONCE", scanned_at_once)
        steps = steps_of(order_of(**job))
    end = max(round(job["length"]["epochs"] * len(lengths)), 1) if "epochs" in job["length"] else 1000
    costs = lengths if "batch_tokens" in job else np.ones_like(lengths)
    expected = [[]]
    for example in order_of(**job).examples_at(range(end)):
        if costs[[*expected[-1], example]].sum() > job.get("batch_tokens", job.get("batch_size")):
            expected.append([])
        expected[-1].append(example)
    assert steps == expected[: job["length"].get("steps")]


@given(
    lengths=st.lists(st.integers(1, MAX_LENGTH) | st.sampled_from([1, MAX_LENGTH]), min_size=30, max_size=60),
    batch_tokens=st.integers(MAX_LENGTH, 150),
    ranks=st.integers(1, 5),
    budget=st.integers(1, 200),
    kind=st.sampled_from(["packed", "padded", "single", "virtual", "router", "router groups"]),
)
def test_every_layout_runs_each_example_once_within_the_estimate(lengths, batch_tokens, ranks, budget, kind):
    lengths = [lengths[each] for each in steps_of(order_of([lengths], batch_tokens=batch_tokens))[0]]
    group = 5 if kind == "router groups" else None
    router = PlannedRouterLoss(coefficient=1, top_k=1, batch_size=group) if "router" in kind else None
    forward = SimpleNamespace(batching=kind if kind in ("padded", "single") else "packed", shares_prompts=False)
    forward.virtual_tokens = 7 * (kind == "virtual")
    mesh = Mesh.of(Parallel(shard=ranks))
    plan = SimpleNamespace(
        training=training_of(batch_tokens=batch_tokens, router_loss=router),
        forward=forward,
        micro_batch_tokens=budget,
        layout=SimpleNamespace(mesh=mesh, pipeline=None),
    )
    step = StepBatch(lengths, len(lengths), fetch=None)
    rounds = assign_in_groups(lengths, ranks, group or len(lengths)) if router else assign_within_budget(plan, step)
    bins = [each for one_round in rounds for each in one_round]
    assert sorted(example for each in bins for example in each) == list(range(len(lengths)))
    estimate = micro_batches_of(plan, mesh, budget)
    assert len(rounds) == 1 or estimate.may_accumulate
    for each in filter(None, bins):
        sizes = [lengths[example] + forward.virtual_tokens for example in each]
        assert (max(sizes) * len(sizes) if kind == "padded" else sum(sizes)) <= estimate.tokens
