"""A setting that the plan goes without is reported, and one that it follows is not."""

import pytest

from shardplan import compile_plan
from shardplan.schemas.graph.probe import Probe
from tests.compiler.graphs import FREE, HEAD_TIE, KEEP, decoder, job

LOST, MOOT = ("cannot-honour", "warning"), ("option-without-effect", "note")
PARTLY = ("small-micro-batch", "note")
SHARD, REPLICATE, TENSOR = {"shard": 2}, {"replicate": 2}, {"tensor": 2}
SKIPS = {"probe": Probe(skips_weights=True)}
MOE = {"experts": 4}
EMBEDDING, BLOCKS, UP = "model.embed_tokens", "model.layers.*", "model.layers.*.mlp.up_proj.weight"
EXPERT_RULE = {"expert": {"model.layers.0.mlp.experts": "replicate"}}
NO_NORM = {"scheme": "adapter", "norm_position": None}
COLUMNS = {"text": "body"}


def sharding(**keys):
    return {"sharding": keys}


def train(**keys):
    return {"train": keys}


def adapter(**keys):
    return {"adapter": keys}


def reported(fields, parallel, sections):
    plan = compile_plan(job(parallel, **sections), decoder(**fields)).unwrap()
    found = [(each.path, (each.code, each.severity)) for each in plan.diagnostics]
    return [(path, kind) for path, kind in found if kind in (LOST, MOOT, PARTLY)]


@pytest.mark.parametrize(
    ("fields", "parallel", "sections", "path", "kind"),
    [
        (SKIPS, SHARD, sharding(defer_reduction=True), "sharding.defer_reduction", LOST),
        (SKIPS, REPLICATE, sharding(defer_reduction=True), "sharding.defer_reduction", LOST),
        ({}, REPLICATE, sharding(defer_reduction=False), "sharding.defer_reduction", MOOT),
        ({}, SHARD, sharding(defer_reduction=True) | train(batch_size=2), "sharding.defer_reduction", MOOT),
        ({}, REPLICATE, sharding(keep_gathered=True), "sharding.keep_gathered", MOOT),
        ({}, SHARD, sharding(keep_gathered=False, defer_reduction=True), "sharding.keep_gathered", LOST),
        ({}, REPLICATE, sharding(units={BLOCKS: KEEP}), "sharding.units", MOOT),
        ({}, SHARD, sharding(units={BLOCKS: FREE}, keep_gathered=True), f"sharding.units.{BLOCKS}", LOST),
        ({"ties": [HEAD_TIE]}, SHARD, sharding(units={EMBEDDING: FREE}), f"sharding.units.{EMBEDDING}", LOST),
        ({}, SHARD, sharding(units={"model": KEEP}), "sharding.units.model", MOOT),
        ({}, SHARD, sharding(tensor={"lm_head": "replicate"}), "sharding.tensor", MOOT),
        ({"vocab": 101}, TENSOR, sharding(tensor={"lm_head": "colwise_rep"}), "sharding.tensor.lm_head", LOST),
        (MOE, SHARD, sharding(**EXPERT_RULE), "sharding.expert", MOOT),
        ({}, REPLICATE, sharding(dims={UP: 1}), f"sharding.dims.{UP}", MOOT),
        ({}, SHARD, sharding(dims={UP: 1}) | adapter(scheme="qlora"), f"sharding.dims.{UP}", LOST),
        ({}, {}, sharding(ignore=["model.norm"]), "sharding.ignore", MOOT),
        ({}, SHARD, sharding(cpu_offload=True), "sharding.cpu_offload", MOOT),
        ({}, {}, {"cluster": {"device": "cpu", "network_gbps": 10}}, "cluster.network_gbps", MOOT),
        ({"blocks": ()}, {}, train(activation_checkpointing=True), "train.activation_checkpointing", LOST),
        ({"blocks": ()}, {}, train(compile=True), "train.compile", LOST),
        ({}, {}, train(micro_batch_tokens=512), "train.micro_batch_tokens", PARTLY),
        (MOE, {}, train(micro_batch_tokens=4096, router_loss={}), "train.micro_batch_tokens", LOST),
        (MOE, {}, train(micro_batch_tokens=4096, router_loss={"batch_size": 1}), "train.micro_batch_tokens", MOOT),
        ({"probe": Probe(batching="single")}, {}, train(micro_batch_tokens=4096), "train.micro_batch_tokens", MOOT),
        (MOE, {}, train(batch_size=8, router_loss={"batch_size": 9}), "train.router_loss.batch_size", LOST),
        ({}, {}, train(optimizer={"weight_decay": 0.1}) | adapter(scheme="ia3"), "train.optimizer.weight_decay", LOST),
        ({}, {}, train(steps=10, checkpoint_every=11), "train.checkpoint_every", MOOT),
        ({}, {}, {"data": {"sources": [{"path": "a", "weight": 2}]}}, "data.sources.0.weight", MOOT),
        ({}, {}, {"data": {"sources": [{"path": "a", "columns": COLUMNS}], "columns": COLUMNS}}, "data.columns", MOOT),
        ({}, {}, adapter(dropout_position="post"), "adapter.dropout_position", MOOT),
        ({}, {}, adapter(init_from="old", init_a="xavier"), "adapter.init_a", MOOT),
        ({}, {}, adapter(weight_tying=True, layers=[0]), "adapter.weight_tying", MOOT),
        ({}, {}, adapter(**NO_NORM, norm_type="mixedfusedlayernorm"), "adapter.norm_type", MOOT),
        ({}, {}, {"adapter": [{"merge": True}, {"scheme": "ia3", "merge": False}]}, "adapter.1.merge", LOST),
        ({}, {}, {"tokenizer": {"train_tokens": ["<end>"]}}, "tokenizer.train_tokens", MOOT),
    ],
)
def test_a_setting_that_is_not_followed_is_reported(fields, parallel, sections, path, kind):
    assert reported(fields, parallel, sections) == [(path, kind)]


@pytest.mark.parametrize(
    ("fields", "parallel", "sections"),
    [
        (SKIPS, SHARD, sharding(defer_reduction=True) | {"precision": "fp32"}),
        (SKIPS, REPLICATE, sharding(defer_reduction="auto", keep_gathered="auto")),
        ({}, SHARD, sharding(keep_gathered=True, defer_reduction=True)),
        ({}, SHARD, sharding(units={BLOCKS: FREE, "model.layers.0": KEEP}, dims={UP: 1}, ignore=["model.norm"])),
        ({}, TENSOR, sharding(tensor={"model.layers.*.mlp.up_proj": "colwise", "lm_head": "replicate"}) | adapter()),
        (MOE, SHARD | {"expert": 2}, sharding(**EXPERT_RULE)),
        ({}, {}, sharding(cpu_offload=True) | {"cluster": {"device": "l4"}}),
        ({}, {}, train(activation_checkpointing=True, compile=True, micro_batch_tokens=2048)),
        (MOE, {}, train(steps=5, checkpoint_every=5, router_loss={"batch_size": 32}, optimizer={"weight_decay": 0.1})),
        ({}, {}, adapter(dropout=0.1, dropout_position="post", init_a="xavier", weight_tying=True)),
        ({}, {}, {"tokenizer": {"train_tokens": ["<end>"]}} | adapter()),
    ],
)
def test_a_setting_that_is_followed_is_not(fields, parallel, sections):
    assert reported(fields, parallel, sections) == []
