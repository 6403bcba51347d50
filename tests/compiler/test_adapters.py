"""What the compiler says and decides about adapters. No torch."""

import pytest

from shardplan import compile_plan
from shardplan.schemas.graph.probe import Probe
from shardplan.schemas.mesh import Axis
from shardplan.verification.adapters import for_miniature
from tests.compiler.graphs import HEAD_TIE, decoder, job

LORA, QLORA, IA3 = {"scheme": "lora", "rank": 2}, {"scheme": "qlora", "rank": 2}, {"scheme": "ia3"}
PTUNING, HEAD = {"scheme": "ptuning"}, {"scheme": "mlp_head"}
TIED = {"weight_tying": True}


def plan_of(adapter, parallel=None, **fields):
    return compile_plan(job(parallel, adapter=adapter), decoder(**fields)).unwrap()


def trained(plan):
    return {each.name: each for each in plan.layout.parameters if each.trainable}


def selective(*targets):
    return {"scheme": "selective", "targets": targets}


@pytest.mark.parametrize(
    ("adapter", "parallel", "code", "path"),
    [
        (LORA | {"layers": [0, 2]}, {}, "invalid-value", "adapter.layers.1"),
        (LORA | {"layers": [-2, -3]}, {}, "invalid-value", "adapter.layers.1"),
        (selective("norms", "re:(q"), {}, "invalid-value", "adapter.targets.1"),
        (selective("re:.*q_proj"), {}, "target-unmatched", "adapter.targets.0"),
        (LORA | {"targets": ["re:(q"]}, {}, "invalid-value", "adapter.targets.0"),
        (LORA | {"exclude": ["qproj"]}, {}, "target-unmatched", "adapter.exclude.0"),
        (LORA | {"targets": ["q_proj"], "exclude": ["attention"]}, {}, "target-unmatched", "adapter"),
        (LORA | {"position_strategy": "add"}, {}, "adapter-conflict", "adapter.position_strategy"),
        (LORA | TIED | {"targets": ["mlp"]}, {}, "adapter-conflict", "adapter.weight_tying"),
        (LORA | TIED | {"position_strategy": "add", "merge": True}, {}, "adapter-conflict", "adapter.merge"),
        (LORA | {"targets": ["lm_head"], "merge": True}, {}, "adapter-conflict", "adapter.merge"),
        (LORA | {"dora": True}, {}, "adapter-conflict", "adapter.dora"),
        (LORA | {"dora": True, "targets": ["attention"]}, {"tensor": 2}, "adapter-layout", "adapter.dora"),
        (QLORA | {"dora": True, "targets": ["attention"]}, {"tensor": 2}, "adapter-layout", "adapter.dora"),
        (selective("attn", "self_attention"), {}, "target-unmatched", "adapter.targets.1"),
        ([selective("q_proj"), QLORA], {}, "adapter-conflict", "adapter.0.targets"),
        ([LORA, QLORA], {}, "adapter-conflict", "adapter.1"),
        ([LORA, {"scheme": "none"}], {}, "adapter-conflict", "adapter.1"),
        ([LORA | {"merge": True}, PTUNING], {}, "adapter-conflict", "adapter.1"),
        ([HEAD, LORA | {"targets": ["lm_head"]}], {}, "adapter-conflict", "adapter.0"),
        ({"file": "adapter_config.json"}, {}, "invalid-value", "adapter.file"),
    ],
)
def test_errors(adapter, parallel, code, path):
    found = compile_plan(job(parallel, adapter=adapter), decoder(experts=2, ties=[HEAD_TIE])).failure()
    assert [(each.code, each.path) for each in found] == [(code, path)]


def test_a_shared_weight_must_be_cut_one_way():
    whole = {f"model.layers.1.attn.{name}": "replicate" for name in ("q_proj", "k_proj", "v_proj", "o_proj", "q_norm")}
    spec = job({"tensor": 2}, adapter=LORA | TIED, sharding={"tensor": whole})
    assert "adapter-layout" in [each.code for each in compile_plan(spec, decoder()).failure()]


def test_targets_count_once_in_any_order():
    plain = plan_of([LORA | {"targets": ["all"]}, IA3])
    assert plan_of([IA3, LORA | {"targets": ["mlp", "q_proj", "all", "attention"]}]).job_id == plain.job_id


def test_a_pattern_and_an_exclusion():
    (adapter,) = plan_of(LORA | {"targets": [r"re:.*\.1\.attn\..*"], "exclude": ["k_proj", "v_proj"]}).adapters
    assert adapter.modules == ("model.layers.1.attn.q_proj", "model.layers.1.attn.o_proj")


@pytest.mark.parametrize("adapter", [LORA, QLORA, IA3, {"scheme": "adapter"} | TIED, selective("attention")])
def test_layer_selection(adapter):
    names = trained(plan_of(adapter | {"layers": [0, 2]}, layers=4)) | dict.fromkeys(
        name for tie in plan_of(adapter | {"layers": [0, 2]}, layers=4).layout.ties for name in tie
    )
    assert {name.split(".")[2] for name in names} == {"0", "2"}


@pytest.mark.parametrize("adapter", [LORA, selective("attention")])
def test_negative_layers_count_from_the_last(adapter):
    from_the_end, from_the_start = (plan_of(adapter | {"layers": each}, layers=4) for each in ([-1, 3, -4], [0, 3]))
    assert {name.split(".")[2] for name in trained(from_the_end)} == {"0", "3"}
    assert from_the_end.job_id == from_the_start.job_id


def test_a_selective_pattern_matches_any_whole_name_of_a_weight():
    plan = plan_of(selective(r"re:model\.layers\.1\.attn\.[qo]_proj\.bias", "re:lm_head.*"), layers=12, ties=[HEAD_TIE])
    biases = {f"model.layers.1.attn.{letter}_proj.bias" for letter in "qo"}
    assert set(trained(plan)) == biases | {"model.embed_tokens.weight"}


def test_a_miniature_gets_patterns_and_layers_that_it_has():
    spec = job(adapter=selective(r"re:.*\.2\d\.mlp\.up.*", "final_norm") | {"layers": [-1, -9]})
    small = for_miniature(spec.adapter, compile_plan(spec, decoder(layers=30)).unwrap(), blocks=2)
    expected = {"model.layers.0.mlp.up_proj.weight", "model.layers.1.mlp.up_proj.weight", "model.norm.weight"}
    assert set(trained(plan_of(small))) == expected


def test_a_tied_weight_has_one_owner_and_only_attention_is_tied():
    units = {name: each.unit for name, each in trained(plan_of(LORA | TIED, {"shard": 2})).items()}
    assert {unit for name, unit in units.items() if ".attn." in name} == {"<root>"}
    assert {unit for name, unit in units.items() if ".mlp." in name} == {"model.layers.0", "model.layers.1"}


def test_ia3_vectors_are_cut_with_their_layers():
    plan = plan_of(IA3, {"tensor": 2})
    parts = [each.box(plan.layout.mesh, plan.layout.mesh.coordinates(1)) for each in trained(plan).values()]
    assert parts == [(range(8, 16),), (range(8, 16),), (range(24, 48),)] * 2


def test_expert_pairs_are_split_and_reported():
    plan = plan_of(LORA, {"shard": 2, "expert": 2}, experts=6)
    pair = trained(plan)["model.layers.0.mlp.experts.gate_up_proj_lora_B"]
    assert (pair.shape, [split.axis for split in pair.splits]) == ((6, 96, 2), [Axis.EXPERT])
    (report,) = (each.choice for each in plan.decisions if each.subject == "lora")
    assert "2 q_proj" in report and "each of 6 routed experts in 2 gate_up_proj, 2 down_proj" in report
    assert not plan.diagnostics
    assert [each.code for each in plan_of(IA3, experts=6).diagnostics] == ["experts-not-adapted"]


def test_qlora_stores_bytes_and_says_what_stays():
    plan = plan_of(QLORA | {"quantize": "targets", "targets": ["mlp"]}, {"shard": 2}, hidden=256, width=1024)
    packed = [each for each in plan.layout.parameters if each.unpacked]
    assert {(each.dtype, each.compute_dtype, len(each.splits)) for each in packed} == {("uint8", "uint8", 1)}
    assert [8 * each.elements / (256 * 1024) for each in packed] == pytest.approx([4.127] * 4, abs=0.002)
    assert plan.summary.base_parameters == plan_of(None, hidden=256, width=1024).summary.base_parameters
    (stays,) = (each.choice for each in plan.decisions if each.subject == "unquantized")
    assert "lm_head" in stays and "q_proj" in stays and "up_proj" not in stays
    full_width_experts = plan_of(QLORA | {"quantize_experts": False}, experts=8)
    assert "mostly-unquantized" in [each.code for each in full_width_experts.diagnostics]


def test_virtual_tokens_take_positions():
    lock = decoder(max_positions=64, probe=Probe(reserved_positions=0))
    assert compile_plan(job(adapter=PTUNING), lock).unwrap().training.max_length == 54
    (found,) = compile_plan(job(adapter=PTUNING, data={"path": "a", "max_length": 55}), lock).failure()
    assert (found.code, found.hint) == ("too-long", "use at most 54")


def test_init_from_is_relative_to_the_plan_and_merge_is_not_maths():
    def plan(folder, **options):
        return compile_plan(job(adapter=LORA | {"init_from": "old"} | options), decoder(), folder).unwrap()

    assert plan("..").adapters[0].init_from == "../old"
    assert plan("..").job_id == plan(".", merge=True).job_id != plan_of(LORA).job_id
