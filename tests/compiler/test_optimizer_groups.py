"""Which rule, rate and decay each trained weight gets."""

import pytest

from shardplan import compile_plan, inspect_model
from shardplan.schemas.names import generalize
from shardplan.schemas.spec import Model
from tests.compiler.graphs import decoder, job
from tests.compiler.test_hints import LLAMA_7B, LLAMA_70B, compiled, on
from tests.jobs import CONFIGS, LORA, untraced, write_config

MUON = {"name": "muon"}


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    return inspect_model(Model(source=str(write_config(tmp_path_factory.mktemp("model"), "gpt_oss"))))


def groups_of(lock, optimizer, **sections):
    plan = compile_plan(job(train={"optimizer": optimizer}, **sections), lock).unwrap()
    return {name: group for group in plan.parameter_groups for name in group.parameters}


def suited(groups):
    return {generalize(name).removeprefix("model.layers.*.") for name, each in groups.items() if not each.plain_adamw}


def test_muon_takes_the_hidden_matrices_and_each_experts(gpt_oss):
    attention = {f"self_attn.{letter}_proj.weight" for letter in "qkvo"}
    mlp = {"mlp.router.weight", "mlp.experts.gate_up_proj", "mlp.experts.down_proj"}
    assert suited(groups_of(gpt_oss, MUON)) == attention | mlp


def test_muon_leaves_an_adapter_on_the_head_to_adamw(gpt_oss):
    groups = groups_of(gpt_oss, MUON, adapter=LORA | {"targets": ["q_proj", "lm_head"]})
    assert suited(groups) == {f"self_attn.q_proj.lora_{letter}.default.weight" for letter in "AB"}


def transposed(groups):
    return {name.split(".", 3)[-1] for name, each in groups.items() if each.transposed}


def test_spectral_scaling_is_told_which_matrices_are_stored_as_inputs_by_outputs(gpt_oss, tmp_path):
    def inspected(name, config):
        with untraced():
            return inspect_model(Model(source=str(write_config(tmp_path / name, config))))

    spectral, experts = MUON | {"scaling": "spectral"}, {"mlp.experts.gate_up_proj", "mlp.experts.down_proj"}
    assert transposed(groups_of(gpt_oss, spectral)) == experts
    assert not transposed(groups_of(gpt_oss, MUON))
    assert not transposed(groups_of(gpt_oss, spectral, adapter=LORA))
    assert not transposed(groups_of(decoder(experts=2, width=16), spectral))
    beside_lora = [LORA, {"scheme": "selective", "targets": ["c_fc"]}]
    assert transposed(groups_of(inspected("gpt2", "gpt2"), spectral, adapter=beside_lora)) == {
        "mlp.c_fc.base_layer.weight"
    }
    llama4 = CONFIGS["qwen3"] | {"model_type": "llama4_text", "num_local_experts": 2, "intermediate_size_mlp": 48}
    found = transposed(groups_of(inspected("llama4", llama4), spectral))
    assert found == {name.replace("mlp", "feed_forward") for name in experts}


def test_embeddings_and_small_weights_keep_whole_state(gpt_oss):
    large = {"lm_head.weight", "mlp.experts.gate_up_proj", "mlp.experts.down_proj"}
    assert suited(groups_of(gpt_oss, {"name": "adamw_8bit"})) == large


def test_lora_plus_also_covers_the_experts(gpt_oss):
    groups = groups_of(gpt_oss, {"groups": [{"targets": ["lora_B"], "lr_ratio": 16}]}, adapter=LORA)
    assert any("experts" in name for name in groups)
    assert all(group.lr_ratio == (16 if "lora_B" in name else 1) for name, group in groups.items())


def test_a_weight_takes_its_first_group_and_the_rest_from_the_optimizer(gpt_oss):
    own = [{"targets": ["layers.0.self_attn"], "lr": 0.05}, {"targets": ["attention", "norms"], "weight_decay": 0.5}]
    groups = groups_of(gpt_oss, {"lr": 0.1, "weight_decay": 0.1, "groups": own})
    expected = {
        "model.layers.0.self_attn.q_proj.weight": (0.5, 0.1),
        "model.layers.0.self_attn.q_proj.bias": (0.5, 0),
        "model.layers.1.self_attn.q_proj.weight": (1, 0.5),
        "model.norm.weight": (1, 0.5),
        "lm_head.weight": (1, 0.1),
    }
    assert {name: (groups[name].lr_ratio, groups[name].weight_decay) for name in expected} == expected


@pytest.mark.parametrize(
    ("optimizer", "place", "hint"),
    [
        ({"groups": [{"targets": ["mlp", "lora_b"], "lr": 1}]}, "0.targets.1", "lora_B"),
        ({"groups": [{"targets": ["re:.*lora_B.*", "re:("], "lr": 1}]}, "0.targets.1", "correct it"),
        ({"groups": [{"targets": ["re:.*lora_B.*", "re:lora_A"], "lr": 1}]}, "0.targets.1", "the whole of a name"),
        ({"groups": [{"targets": ["embedding"], "lr": 1}]}, "0.targets.0", "attention"),
        ({"groups": [{"targets": ["all"], "lr": 1}, {"targets": ["lora_B"], "lr": 2}]}, "1.targets", "narrower"),
        ({"lr": 0, "groups": [{"targets": ["lora_B"], "lr": 1}]}, "0.lr", "selective"),
        ({"lr": 1e-300, "groups": [{"targets": ["lora_B"], "lr": 1e300}]}, "0.lr", "train.optimizer.lr"),
        ({"name": "sgd", "groups": [{"targets": ["lora_B"], "adamw": True}]}, "0.adamw", "remove"),
    ],
)
def test_a_group_without_effect_is_an_error(optimizer, place, hint):
    (error,) = compile_plan(job(adapter=LORA, train={"optimizer": optimizer}), decoder()).failure()
    assert error.path == f"train.optimizer.groups.{place}"
    assert hint in error.hint


@pytest.mark.parametrize(
    ("optimizer", "bytes_a_weight"),
    [
        ({}, 16),
        ({"name": "muon"}, 12),
        ({"name": "adamw_8bit"}, 10),
        ({"master_weights": False}, 8),
        ({"name": "adamw_8bit", "master_weights": False}, 6),
    ],
)
def test_the_bytes_of_a_trained_weight(optimizer, bytes_a_weight):
    plan = compiled(on(devices=8, parallel={"shard": 8}, train={"optimizer": optimizer}), LLAMA_7B).unwrap()
    state = plan.memory.parameter_bytes + plan.memory.gradient_bytes + plan.memory.optimizer_bytes
    assert 8 * state / plan.summary.trainable_parameters == pytest.approx(bytes_a_weight, rel=0.03)


@pytest.mark.parametrize(
    ("sections", "lock", "change"),
    [
        (on(), LLAMA_7B, "train.optimizer."),
        (on(adapter=LORA), LLAMA_70B, "adapter.scheme: qlora"),
        (on(adapter=[{"scheme": "selective", "targets": ["norms"]}, LORA]), LLAMA_70B, "adapter.1.scheme: qlora"),
    ],
)
def test_fewer_bits_are_suggested_and_never_chosen(sections, lock, change):
    (error,) = (each for each in compiled(sections, lock).failure() if each.code == "does-not-fit")
    assert f"in fewer bits with {change}" in error.hint


def test_a_group_can_go_without_muon(gpt_oss):
    groups = groups_of(gpt_oss, MUON | {"groups": [{"targets": ["router", "attention"], "adamw": True}]})
    assert suited(groups) == {"mlp.experts.gate_up_proj", "mlp.experts.down_proj"}
