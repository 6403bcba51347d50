"""How the compiler estimates, balances and chooses context and pipeline parallelism."""

from dataclasses import replace
from itertools import combinations, pairwise

import pytest

from shardplan import compile_plan
from shardplan.compiler.compile import resolve_job, resolver
from shardplan.compiler.memory.activations import activations_of
from shardplan.compiler.search.choices import choose_layout
from shardplan.compiler.search.fitting import fewest_devices
from shardplan.compiler.search.listing import fastest
from shardplan.compiler.search.space import is_wider
from shardplan.schemas.graph.probe import Probe, Routing
from tests.compiler.graphs import HEAD_TIE, SEPARABLE, decoder
from tests.compiler.test_hints import with_graph
from tests.compiler.test_search import spec_on


def model(layers=16, heads=32, vocab=32000, probe=SEPARABLE, **more):
    """Its guessed activations count as traced, so that a job that does not fit is refused."""
    sizes = {"hidden": 4096, "kv_heads": 2, "head_dim": 128, "width": 14000}
    lock = decoder(layers=layers, heads=heads, vocab=vocab, **sizes, probe=Probe(**probe), **more)
    return with_graph(lock, activations=activations_of(resolve_job(spec_on(), lock).unwrap()))


MODEL = model()
BALANCED = {"routing": Routing(coefficient=0.1, top_k=2)}
SLOW_NETWORK = {"network_gbps": 10}


def plan_of(lock=MODEL, **spec):
    return compile_plan(spec_on(**spec), lock).unwrap()


def piped(degree=4, lock=MODEL, schedule="1f1b", stages=None, **spec):
    sharding = {"pipeline_schedule": schedule, "pipeline_stages": stages}
    return plan_of(lock, devices=degree, parallel={"pipeline": degree}, sharding=sharding, **spec)


def stages_of(plan):
    return [len(stage) for stage in plan.layout.pipeline.stages]


def choices_of(plan):
    return {each.subject: each.choice for each in plan.decisions}


def test_context_divides_the_activations_and_shards_the_state():
    train = {"batch_size": 4, "micro_batch_tokens": 8192, "activation_checkpointing": False}
    shards, shares = (plan_of(devices=4, length=8192, parallel={axis: 4}, train=train) for axis in ("shard", "context"))
    assert shares.memory.parameter_bytes == shards.memory.parameter_bytes
    assert 1 / 4 < shares.memory.at_peak.activation_bytes / shards.memory.at_peak.activation_bytes < 1 / 3


def test_the_device_checks_and_a_note_follow_the_heads_of_a_context_rank():
    even, uneven = (plan_of(model(heads=heads), devices=4, parallel={"context": 4}) for heads in (32, 6))
    assert [(each.heads, each.kv_heads) for each in even.device_checks.attention_shapes] == [(8, 1)]
    assert [(each.heads, each.kv_heads) for each in uneven.device_checks.attention_shapes] == [(2, 2)]
    assert not even.diagnostics
    (note,) = uneven.diagnostics
    assert (note.code, "25%" in note.message) == ("uneven-heads", True)


def test_the_first_rank_has_as_many_micro_batches_in_flight_as_there_are_ranks():
    def memory(examples):
        train = {"batch_size": examples, "micro_batch_tokens": 2048, "activation_checkpointing": False}
        return piped(stages=[4, 4, 4, 4], train=train).memory

    five, many = memory(5), memory(40)
    assert five == many
    assert many.pipeline_rank == 0
    assert many.at_peak.activation_bytes / memory(2).at_peak.activation_bytes > 1.8


def test_a_pipeline_is_taken_to_be_full_if_conversations_are_split():
    def needed(examples, splits):
        train = {"batch_size": examples, "micro_batch_tokens": 2048, "activation_checkpointing": False}
        spec = spec_on(devices=4, parallel={"pipeline": 4}, sharding={"pipeline_stages": [4] * 4}, train=train)
        job = replace(resolve_job(spec, MODEL).unwrap(), splits_conversations=splits)
        return choose_layout(job, resolver(MODEL)).memory.needed_bytes

    assert needed(2, splits=False) < needed(40, splits=False) <= needed(2, splits=True)


def test_a_tied_weight_is_on_both_ends_and_its_gradient_is_sent():
    tied, untied = (piped(2, lock, stages=[1, 15]) for lock in (model(ties=[HEAD_TIE]), MODEL))
    assert tied.memory.pipeline_rank == 1
    assert tied.memory.parameter_bytes == untied.memory.parameter_bytes
    (with_tie,), (without,) = tied.speed.traffic, untied.speed.traffic
    assert (with_tie.axis, with_tie.collective) == ("pipeline", "send")
    assert with_tie.sent_bytes - without.sent_bytes == 32000 * 4096 * 4


@pytest.mark.parametrize(("vocab", "memory_gib"), [(1000, 79), (150_000, 79), (32000, 20)])
def test_no_other_split_is_faster_than_the_balanced_one(vocab, memory_gib):
    lock = model(layers=8, vocab=vocab)
    job = {"length": 8192, "cluster": {"memory_gib": memory_gib}, "train": {"micro_batch_tokens": 8192}}

    def seconds(stages):
        spec = spec_on(devices=3, parallel={"pipeline": 3}, sharding={"pipeline_stages": stages}, **job)
        return compile_plan(spec, lock).map(lambda plan: plan.speed.step_seconds).value_or(float("inf"))

    splits = ([stop - start for start, stop in pairwise((0, *cuts, 8))] for cuts in combinations(range(1, 8), 2))
    assert piped(3, lock, **job).speed.step_seconds <= min(map(seconds, splits)) * 1.01


def test_a_large_head_takes_the_place_of_blocks():
    assert stages_of(piped(lock=model(vocab=1000))) == [4, 4, 4, 4]
    *others, last = stages_of(piped(lock=model(vocab=150_000)))
    assert last < min(others)


def test_each_rank_recomputes_only_what_it_must():
    layout = piped(stages=[4, 4, 4, 4], length=16384, cluster={"memory_gib": 48}).layout
    counts = [len(set(stage) & set(layout.checkpointed)) for stage in layout.pipeline.stages]
    assert counts == sorted(counts, reverse=True)
    assert counts[0] > counts[-1] == 0
    first_of_each = (stage[:count] for stage, count in zip(layout.pipeline.stages, counts, strict=True))
    assert layout.checkpointed == tuple(block for blocks in first_of_each for block in blocks)


def test_the_bubble_is_that_of_the_schedule():
    # Long examples, so that the optimizer takes little of the time.
    job = {"lock": model(vocab=100), "length": 8192, "train": {"batch_size": 8, "micro_batch_tokens": 8192}}
    for stages, share in (([4] * 4, 3 / 8), ([2] * 8, 3 / 16)):
        speed = piped(schedule="auto", stages=stages, **job).speed
        assert speed.bubble_seconds / speed.compute_seconds == pytest.approx(share, rel=0.1)


@pytest.mark.parametrize(
    ("train", "key"),
    [
        ({"batch_size": 3}, "parallel.pipeline"),
        ({"batch_size": 4, "micro_batch_tokens": 4096}, "train.micro_batch_tokens"),
        ({"batch_size": 4, "router_loss": {"coefficient": 0.1}}, "train.router_loss.batch_size"),
    ],
)
def test_too_few_micro_batches_for_the_ranks_get_a_warning(train, key):
    (warning,) = piped(lock=model(layers=4, experts=4, probe=SEPARABLE | BALANCED), train=train).diagnostics
    assert (warning.code, key in warning.hint) == ("idle-pipeline", True)


def test_few_examples_get_small_micro_batches_and_an_interleaved_schedule():
    few, many = (piped(schedule="auto", train={"batch_size": size}) for size in (4, 1024))
    assert few.micro_batch_tokens == 2048 < many.micro_batch_tokens
    assert choices_of(few)["pipeline_schedule"].startswith("interleaved")
    assert choices_of(few)["pipeline_stages"] == str(stages_of(few))
    assert (few.layout.pipeline.micro_batches, many.layout.pipeline.micro_batches) == (4, 16)


def test_the_spec_fixes_the_schedule_or_the_stages():
    assert len(stages_of(piped(train={"batch_size": 8}))) == 4
    assert len(stages_of(piped(schedule="interleaved", train={"batch_size": 1024}))) > 4
    fixed = piped(2, schedule="auto", stages=[1, 2, 3, 10])
    assert stages_of(fixed) == [1, 2, 3, 10]
    assert not {"pipeline_schedule", "pipeline_stages"} & choices_of(fixed).keys()


def test_stages_that_do_not_add_up_are_refused_under_auto_too():
    (error,) = compile_plan(spec_on(sharding={"pipeline_stages": [8, 9]}), MODEL).failure()
    assert (error.code, error.path) == ("pipeline-stages", "sharding.pipeline_stages")


def test_a_memory_hint_offers_to_balance_the_stages():
    spec = spec_on(
        devices=2, parallel={"pipeline": 2}, sharding={"pipeline_stages": [1, 15]}, cluster={"memory_gib": 40}
    )
    (error,) = compile_plan(spec, MODEL).failure()
    assert "sharding.pipeline_stages: null" in error.hint


def test_context_that_spans_nodes_is_told_the_degrees_that_do_not():
    (warning,) = plan_of(model(heads=64), nodes=2, parallel={"context": 8, "tensor": 2}).diagnostics
    assert warning.hint.startswith("context stays inside a node at 1, 2 or 4,")


def test_without_a_pipeline_its_keys_get_a_note():
    plan = plan_of(parallel={"shard": 8}, sharding={"pipeline_schedule": "1f1b", "pipeline_stages": [8, 8]})
    assert [(each.code, each.path) for each in plan.diagnostics] == [
        ("option-without-effect", "sharding.pipeline_schedule"),
        ("option-without-effect", "sharding.pipeline_stages"),
    ]


@pytest.mark.parametrize(
    "spec", [{"devices": 2}, {"devices": 8}, {"nodes": 4}, {"devices": 2, "length": 64, "cluster": {"device": "cpu"}}]
)
def test_auto_leaves_an_ordinary_job_without_them(spec):
    assert not is_wider(plan_of(model(layers=2), **spec).layout.mesh)


def test_auto_puts_a_pipeline_across_a_slow_network_unless_the_loop_is_the_callers():
    spec = spec_on(nodes=4, cluster=SLOW_NETWORK, train={"batch_size": 128})
    plan, for_own_loop = (compile_plan(each, MODEL).unwrap() for each in (spec, spec.model_copy(update={"data": None})))
    assert [each.axis for each in plan.speed.traffic if each.crosses_nodes] == ["pipeline"]
    assert "full-length examples" in plan.decisions[0].reason
    assert not is_wider(for_own_loop.layout.mesh)


def test_a_gain_of_under_a_twentieth_is_not_taken():
    taken = set()
    for gbps in (5, 10, 13, 16, 19, 400):
        spec = spec_on(nodes=2, cluster={"network_gbps": gbps}, train={"batch_size": 256})
        found = fastest(resolve_job(spec, MODEL).unwrap(), resolver(MODEL), count=100)
        usual, wider = (
            min(each.speed.step_seconds for each in found if is_wider(each.parallel) == kind) for kind in (False, True)
        )
        assert is_wider(found[0].parallel) == (wider <= 0.95 * usual)
        if wider < usual:
            taken.add(is_wider(found[0].parallel))
    assert taken == {False, True}


LONG = {"length": 2**19, "train": {"batch_size": 1, "activation_offload": False}}


def test_auto_fewest_and_the_hints_find_context_where_nothing_else_fits():
    assert plan_of(**LONG).layout.mesh.context > 1
    (error,) = (
        each
        for each in compile_plan(spec_on(parallel={"shard": 8}, **LONG), MODEL).failure()
        if each.severity == "error"
    )
    assert "context: " in error.hint
    cluster = fewest_devices(resolve_job(spec_on(devices=1, **LONG), MODEL).unwrap(), resolver(MODEL))
    assert plan_of(devices=cluster.devices, **LONG).layout.mesh.context > 1


def test_a_mesh_hint_keeps_as_much_of_both_axes_as_it_can():
    spec = spec_on(parallel={"context": 2, "pipeline": 4})
    (error,) = compile_plan(spec, model(layers=3)).failure()
    assert error.hint.endswith("parallel: {shard: 2, context: 2, pipeline: 2}")
