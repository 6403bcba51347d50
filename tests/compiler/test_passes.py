import pytest

from shardplan import compile_plan, inspect_model
from shardplan.files.formats import to_json
from shardplan.schemas.base import Rule
from shardplan.schemas.graph import DeclaredPlans, Quantization
from shardplan.schemas.graph.probe import FailedProbe, LogitTransform, Probe, Routing
from shardplan.schemas.graph.sources import FolderSource
from shardplan.schemas.mesh import Axis
from shardplan.schemas.spec import Model
from tests.compiler.graphs import FREE, HEAD_TIE, KEEP, decoder, job
from tests.jobs import write_config

LORA = {"scheme": "lora", "rank": 2}
GPU = {"devices_per_node": 8, "device": "h100-80gb"}


def plan_of(lock, parallel=None, **sections):
    return compile_plan(job(parallel, **sections), lock).unwrap()


def units_of(lock, **rules):
    return {unit.modules: unit.reshard_after_forward for unit in plan_of(lock, {"shard": 2}, **rules).layout.units}


def parameter(plan, name):
    return next(each for each in plan.layout.parameters if each.name == name)


def test_norm_and_head_form_one_kept_unit_and_the_root_is_last():
    assert list(units_of(decoder()).items()) == [
        (("model.norm", "lm_head"), False),
        (("model.layers.0",), True),
        (("model.layers.1",), True),
        (("model.embed_tokens",), True),
        (("",), False),
    ]


@pytest.mark.parametrize("embedding", [FREE, KEEP])
@pytest.mark.parametrize("head", [FREE, KEEP])
def test_a_tied_embedding_shares_the_heads_unit(embedding, head):
    units = units_of(decoder(ties=[HEAD_TIE]), sharding={"units": {"model.embed_tokens": embedding, "lm_head": head}})
    (shared,) = (modules for modules in units if "lm_head" in modules)
    keeps = KEEP in (embedding, head)
    assert shared == (("model.embed_tokens", "model.norm", "lm_head") if keeps else ("model.embed_tokens", "lm_head"))
    assert units[shared] is not keeps


def test_a_tie_across_blocks_moves_to_the_unit_around_both():
    tie = ("model.layers.0.mlp.up_proj.weight", "model.layers.1.mlp.up_proj.weight")
    assert parameter(plan_of(decoder(ties=[tie]), {"shard": 2}), tie[0]).unit == "<root>"
    nested = plan_of(decoder(ties=[tie]), {"shard": 2}, sharding={"units": {"model": FREE}})
    assert parameter(nested, tie[0]).unit == "model"


def test_an_exact_name_beats_a_wildcard_in_any_order():
    for rules in ({"model.layers.1": FREE, "model.layers.*": KEEP}, {"model.layers.*": KEEP, "model.layers.1": FREE}):
        units = units_of(decoder(), sharding={"units": rules})
        assert (units["model.layers.0",], units["model.layers.1",]) == (False, True)


def test_units_are_derived_where_the_declared_plan_misses_the_blocks():
    assert units_of(decoder(declares=False)) == units_of(decoder())
    assert "units" in [decision.subject for decision in plan_of(decoder(declares=False)).decisions]


def test_frozen_weights_that_stay_whole_belong_to_no_unit():
    layout = plan_of(decoder(), {"replicate": 2}, adapter=LORA).layout
    assert {(each.trainable, each.unit is not None, each.dtype) for each in layout.parameters} == {
        (True, True, "fp32"),
        (False, False, "bf16"),
    }
    assert {(unit.kind, unit.axes) for unit in layout.units} == {("replicate", (Axis.REPLICATE,))}


def test_few_experts_over_many_ranks_are_not_padded():
    cluster = {"nodes": 128, "devices_per_node": 8, "device": "h100-80gb"}
    plan = plan_of(decoder(experts=8, hidden=2048, width=1024), {"shard": 1024}, cluster=cluster)
    assert [split.dim for split in parameter(plan, "model.layers.0.mlp.experts.down_proj").splits] == [1]


def test_norm_groups_name_their_axes():
    plan = plan_of(
        decoder(experts=8), {"replicate": 2, "shard": 2, "tensor": 2, "expert": 2}, sharding={"ignore": ["model.norm"]}
    )
    assert {(group.kind, group.axes) for group in plan.layout.norm_groups} == {
        ("dense", ("shard", "tensor")),
        ("dense", ("shard",)),
        ("expert", ("expert_shard", "expert")),
        ("replicated", ()),
    }
    assert parameter(plan, "model.layers.0.attn.q_norm.weight").summed_over == ("tensor",)
    assert parameter(plan, "model.norm.weight").summed_over == ("replicate", "shard")


def test_a_plan_does_not_grow_with_the_ranks():
    lock = decoder(hidden=16384, width=16384, vocab=16384)
    train = {"activation_checkpointing": False, "micro_batch_tokens": 2048}
    plans = (plan_of(lock, {"shard": 8 * nodes}, cluster=GPU | {"nodes": nodes}, train=train) for nodes in (2, 2048))
    small, large = (len(to_json(plan)) for plan in plans)
    assert abs(large - small) < 100


def test_the_job_id_follows_the_maths_alone():
    lock, base = decoder(), plan_of(decoder(), train={"steps": 5})
    same = plan_of(lock, {"shard": 4}, train={"steps": 9, "activation_checkpointing": True, "micro_batch_tokens": 9})
    assert (same.job_id, same.training.optimizer) == (base.job_id, base.training.optimizer)
    assert same.fingerprint != base.fingerprint
    for sections in ({"train": {"seed": 1}}, {"precision": "fp32"}, {"adapter": LORA}, {"data": {"path": "a"}}):
        assert plan_of(lock, **sections).job_id != base.job_id


def test_defaults():
    training = plan_of(decoder()).training
    assert (training.max_length, training.batch_size, training.length.epochs) == (2048, 32, 1)
    assert (training.optimizer.name, training.clip.max_norm) == ("adamw", 1.0)
    assert plan_of(decoder(max_positions=514, probe=Probe(reserved_positions=2))).training.max_length == 512
    assert plan_of(decoder(), adapter=LORA).adapters[0].alpha == 2
    for adapter in (None, {"scheme": "none"}, {"scheme": None}, []):
        summary = plan_of(decoder(), adapter=adapter).summary
        assert summary.trainable_parameters == summary.base_parameters


def test_auto_replicates_what_fits_and_shards_what_does_not():
    def mesh(hidden):
        spec = job(cluster=GPU).model_copy(update={"parallel": "auto"})
        return compile_plan(spec, decoder(layers=32, hidden=hidden, width=8 * hidden)).unwrap().layout.mesh

    assert (mesh(512).replicate, mesh(4096).shard) == (8, 8)


SINKS = Probe(eager_attention=True, attention_terms=("sinks",))
REPLACEABLE = Probe(batching="padded", replaceable_attention=True)


@pytest.mark.parametrize(
    ("fields", "sections", "expected"),
    [
        ({}, {}, ("packed", "strips", "chunked")),
        ({"probe": Probe(flash_attention=False)}, {}, ("packed", "sdpa", "chunked")),
        ({}, {"cluster": GPU}, ("packed", "varlen", "chunked")),
        ({}, {"cluster": GPU, "precision": "fp32"}, ("packed", "efficient", "chunked")),
        ({}, {"cluster": {**GPU, "device": "t4"}, "precision": "fp32"}, ("packed", "efficient", "chunked")),
        ({}, {"cluster": {**GPU, "device": "unlisted", "memory_gib": 15}}, ("packed", "varlen", "chunked")),
        ({"probe": Probe(flash_attention=False)}, {"cluster": GPU}, ("packed", "efficient", "chunked")),
        ({"probe": Probe(narrow_values=True)}, {"cluster": GPU}, ("packed", "varlen", "chunked")),
        ({"probe": Probe(narrow_values=True)}, {}, ("packed", "sdpa", "chunked")),
        ({"head_dim": 512}, {"cluster": GPU}, ("packed", "flex", "chunked")),
        ({"probe": SINKS}, {"cluster": GPU}, ("packed", "flex", "chunked")),
        ({"probe": SINKS}, {"cluster": {**GPU, "device": "t4"}, "precision": "fp32"}, ("packed", "eager", "chunked")),
        ({"probe": SINKS}, {}, ("packed", "eager", "chunked")),
        ({"probe": REPLACEABLE}, {"cluster": GPU}, ("padded", "varlen", "chunked")),
        ({"probe": REPLACEABLE}, {}, ("padded", "sdpa", "chunked")),
        (
            {"probe": Probe(eager_attention=True, logits=LogitTransform(cap=30))},
            {"cluster": GPU},
            ("packed", "eager", "chunked"),
        ),
        ({"probe": Probe(batching="padded", logits=None)}, {"cluster": GPU}, ("padded", "sdpa", "model_logits")),
        ({"probe": FailedProbe(reason="no")}, {}, ("single", "eager", "model_logits")),
        ({"rescales_past": 1024}, {}, ("single", "sdpa", "chunked")),
        ({}, {"adapter": {**LORA, "targets": ["lm_head"]}}, ("packed", "strips", "model_logits")),
    ],
)
def test_the_forward_path(fields, sections, expected):
    forward = plan_of(decoder(**fields), {"shard": 8}, **sections).forward
    assert (forward.batching, forward.attention, forward.loss.kind) == expected


ODD_PLAN = DeclaredPlans(units=(Rule(pattern="model.norm", value="odd"),))
UNCALLED = Probe(uncalled=("model.layers.*.attn.k_proj",))
UP = "model.layers.*.mlp.up_proj"


@pytest.mark.parametrize(
    ("fields", "parallel", "sections", "code", "path", "hint"),
    [
        ({}, {"shard": 2}, {"cluster": GPU}, "mesh-size", "parallel", "shard: 8"),
        ({}, {}, {"cluster": {"device": "h100-08gb"}}, "unknown-device", "cluster.device", "h100-80gb"),
        ({}, {"shard": 2**21}, {}, "too-many-devices", "cluster", "lower"),
        ({}, {}, {"sharding": {"units": {"lm_head": "keep_full"}}}, "unknown-strategy", "sharding.units.lm_head", KEEP),
        ({"declared": ODD_PLAN}, {}, {}, "unknown-strategy", "model.source", "model.norm"),
        (
            {},
            {},
            {"sharding": {"units": {"layers.*": FREE}}},
            "rule-unmatched",
            "sharding.units.layers.*",
            "model.layers.*",
        ),
        (
            {},
            {},
            {"sharding": {"units": {"model.layers.2": FREE}}},
            "rule-unmatched",
            "sharding.units.model.layers.2",
            "layers.1",
        ),
        ({}, {}, {"sharding": {"ignore": ["model.nrom"]}}, "rule-unmatched", "sharding.ignore.0", "model.norm"),
        (
            {},
            {},
            {"sharding": {"units": {"model.layers": FREE}}},
            "rule-on-container",
            "sharding.units.model.layers",
            "layers.*",
        ),
        (
            {},
            {},
            {"adapter": {**LORA, "targets": ["q_proj", "vproj"]}},
            "target-unmatched",
            "adapter.targets.1",
            "v_proj",
        ),
        (
            {"probe": UNCALLED},
            {},
            {"adapter": [{**LORA, "targets": ["k_proj"]}]},
            "target-unmatched",
            "adapter.0.targets.0",
            "q_proj",
        ),
        ({}, {}, {"adapter": [LORA, LORA]}, "adapter-conflict", "adapter.1", "merge"),
        ({"heads": 32, "kv_heads": 4}, {"tensor": 8}, {}, "tensor-splits-head", "parallel.tensor", "1, 2 or 4"),
        ({"heads": 40, "kv_heads": 10}, {"tensor": 4}, {}, "tensor-splits-head", "parallel.tensor", "1 or 2"),
        ({"width": 49}, {"tensor": 2}, {}, "tensor-splits-width", "parallel.tensor", "may be 1 here"),
        ({"declares": False}, {"tensor": 2}, {}, "no-tensor-plan", "parallel.tensor", "shard"),
        ({}, {"tensor": 2}, {"sharding": {"tensor": {UP: "replicate"}}}, "style-mismatch", "sharding.tensor", "verify"),
        (
            {},
            {"tensor": 2},
            {"sharding": {"tensor": {UP: "colwize"}}},
            "unknown-strategy",
            f"sharding.tensor.{UP}",
            "colwise",
        ),
        ({"experts": 6}, {"shard": 8, "expert": 3}, {}, "expert-mesh", "parallel.expert", "{shard: 8, expert: 2}"),
        ({"experts": 60}, {"shard": 8, "expert": 8}, {}, "experts-not-divisible", "parallel.expert", "1, 2 or 4"),
        ({}, {"shard": 2, "expert": 2}, {}, "expert-on-dense", "parallel.expert", "1"),
        ({}, {"shard": 3}, {"sharding": {"dims": {"lm_head.weight": 1}}}, "uneven-shard", "sharding.dims", "may be 0"),
        ({"quantization": Quantization(method="awq")}, {}, {}, "quantized-checkpoint", "model.source", "bf16"),
        ({"remote_code": True}, {}, {}, "remote-code", "model.source", "trust_remote_code"),
        ({"probe": Probe(causal=False)}, {}, {}, "model-not-causal", "model.source", "decoder"),
        (
            {"probe": Probe(reserved_positions=0)},
            {},
            {"data": {"path": "a", "max_length": 5000}},
            "too-long",
            "data.max_length",
            "4096",
        ),
        (
            {},
            {},
            {"data": {"path": "a", "max_length": 600}, "train": {"batch_tokens": 500}},
            "invalid-value",
            "train.batch_tokens",
            "at least 600",
        ),
        (
            {},
            {},
            {"data": {"path": "a", "overflow": "split"}, "adapter": {"scheme": "mlp_head"}},
            "invalid-value",
            "data.overflow",
            "truncate",
        ),
        (
            {"experts": 8, "probe": Probe(batching="padded", routing=Routing(top_k=2, coefficient=0.1))},
            {},
            {"train": {"batch_tokens": 500, "router_loss": {}}},
            "missing-key",
            "train.router_loss",
            "router_loss.batch_size",
        ),
        ({}, {}, {"train": {"router_loss": {}}}, "no-router-loss", "train.router_loss", "remove"),
        ({"vocab": 2**28}, {}, {"cluster": {"device": "l4"}}, "does-not-fit", "cluster", "shard"),
    ],
)
def test_an_error_has_a_place_and_a_fix(fields, parallel, sections, code, path, hint):
    (found,) = compile_plan(job(parallel, **sections), decoder(**fields)).failure()
    assert (found.code, found.severity, found.path) == (code, "error", path)
    assert hint in found.hint


def test_batch_tokens_lowers_the_default_length_and_a_step_that_fits_runs_at_once():
    assert plan_of(decoder(), train={"batch_tokens": 500}).training.max_length == 500
    train = {"batch_tokens": 30_000}
    plan = plan_of(decoder(), {"shard": 8}, cluster=GPU, data={"path": "a", "max_length": 1000}, train=train)
    assert (plan.training.batch_size, plan.micro_batch_tokens, plan.speed.micro_batches) == (
        None,
        29_000 // 8 + 1000,
        1,
    )


def test_each_unmatched_target_is_its_own_error():
    found = compile_plan(job(adapter={**LORA, "targets": ["one", "q_proj", "two"]}), decoder()).failure()
    assert [each.path for each in found] == ["adapter.targets.0", "adapter.targets.2"]


@pytest.mark.parametrize(
    ("fields", "parallel", "sections", "code"),
    [
        ({"experts": 8}, {"tensor": 2}, {}, "left-replicated"),
        ({"vocab": 1001}, {"tensor": 2}, {}, "left-replicated"),
        ({}, {"tensor": 2}, {"cluster": {"nodes": 2, "device": "cpu"}}, "crosses-nodes"),
        (
            {"experts": 8},
            {"shard": 8, "expert": 8},
            {"cluster": {**GPU, "nodes": 2, "devices_per_node": 4}},
            "crosses-nodes",
        ),
        ({"saved_from": "DecoderForSequenceClassification"}, {}, {}, "no-weights"),
        ({}, {}, {"train": {"steps": 10, "schedule": {"warmup_steps": 100}}}, "long-warmup"),
        ({"quantization": Quantization(method="fp8")}, {}, {}, "dequantized"),
        ({"probe": Probe(batching="padded")}, {}, {}, "not-packed"),
        ({}, {}, {"data": {"path": "a", "max_length": 5000}}, "beyond-context"),
    ],
)
def test_advice_does_not_stop_the_plan(fields, parallel, sections, code):
    assert [found.code for found in plan_of(decoder(**fields), parallel, **sections).diagnostics] == [code]


def test_missing_weights_matter_only_if_they_are_to_be_loaded():
    lock = decoder().model_copy(update={"source": FolderSource(path="model", has_weights=False)})
    assert [(found.code, found.severity) for found in plan_of(lock).diagnostics] == [("no-weights", "warning")]
    assert plan_of(lock, model={"source": "model", "init": "random"}).diagnostics == ()


def test_a_bias_for_each_expert_does_not_decay(tmp_path):
    write_config(tmp_path, "gpt_oss")
    plan = plan_of(inspect_model(Model(source=str(tmp_path))), train={"optimizer": {"weight_decay": 0.1}})
    decay = {name: group.weight_decay for group in plan.parameter_groups for name in group.parameters}
    mlp = "model.layers.0.mlp"
    assert len(parameter(plan, f"{mlp}.experts.down_proj_bias").shape) == 2
    assert {decay[name] for name in decay if name.endswith("bias")} == {0}
    assert decay[f"{mlp}.experts.down_proj"] == decay[f"{mlp}.router.weight"] == 0.1
