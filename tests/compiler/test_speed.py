"""The model of a step's time, on hand-built graphs."""

import pytest

from shardplan import compile_plan
from shardplan.compiler.devices import GPUS
from shardplan.schemas.graph.probe import ContextProbe, Probe
from tests.compiler.graphs import decoder, job

LAYERS, HEAD_DIM, LENGTH = 4, 128, 2**17
H100 = GPUS["h100-80gb"]


def speed_of(parallel, heads=8, kv_heads=2, length=LENGTH, probe=None, **train):
    probe = probe or Probe(context=ContextProbe())
    lock = decoder(LAYERS, 1024, heads, kv_heads, HEAD_DIM, width=2048, max_positions=None, probe=probe)
    spec = job(parallel)
    cluster = {"devices_per_node": spec.cluster.devices, "device": "h100-80gb", "memory_gib": 10**5}
    train = {"batch_size": 4, "micro_batch_tokens": length, "activation_checkpointing": False} | train
    spec = job(parallel, cluster=cluster, train=train, data={"path": "unused", "max_length": length})
    return compile_plan(spec, lock).unwrap().speed


def traffic_of(speed):
    return {(each.collective, each.axis): each for each in speed.traffic}


def test_context_shares_out_the_work_as_shard_does():
    by_examples, by_tokens = speed_of({"shard": 4}), speed_of({"context": 4})
    assert by_tokens.compute_seconds == pytest.approx(by_examples.compute_seconds, rel=0.01)
    assert by_tokens.step_seconds > by_examples.step_seconds
    assert ("reduce_scatter", "shard_context") in traffic_of(by_tokens)


def test_spare_heads_cost_as_much_as_real_ones():
    six, eight = (speed_of({"context": 4}, heads).compute_seconds for heads in (6, 8))
    assert six == pytest.approx(eight, rel=0.02)


@pytest.mark.parametrize(("checkpointing", "passes"), [(False, 2), (True, 3)])
def test_each_pass_of_attention_has_four_all_to_alls(checkpointing, passes):
    speed = speed_of({"context": 4}, activation_checkpointing=checkpointing)
    exchange = traffic_of(speed)["all_to_all", "context"]
    attention_calls = speed.micro_batches * LAYERS * passes
    # Two query heads in and out, and a key/value head that two ranks each get.
    heads = 2 * 2 + 2 * 1
    assert exchange.calls == 4 * attention_calls
    assert exchange.sent_bytes == attention_calls * LENGTH * heads * HEAD_DIM * 2 * 3 // 4


def test_long_examples_run_at_the_rate_of_attention():
    speed = speed_of({}, length=2**20)
    causal_pairs = 4 * 2**40 / 2
    flops = LAYERS * causal_pairs * 4 * 8 * HEAD_DIM * 3.5
    assert flops / speed.step_seconds == pytest.approx(H100.attention_ceiling, rel=0.01)


def test_auto_is_timed_as_compiled_unless_something_prevents_that():
    packed, padded = Probe(batching="packed"), Probe(batching="padded")

    def seconds(probe, asked):
        return speed_of({}, length=1024, probe=probe, compile=asked).step_seconds

    assert seconds(packed, "auto") == seconds(packed, True) < seconds(packed, False)
    assert seconds(padded, "auto") == seconds(padded, False)
