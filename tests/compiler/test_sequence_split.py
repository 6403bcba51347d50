"""When a plan splits its blocks along the sequence, what it then sums, and what that saves."""

import pytest

from shardplan.schemas.mesh import Axis
from shardplan.verification.peak_memory import traced_peaks
from tests.jobs import CONFIGS, LORA, plan_for, write_config

TENSOR = {"tensor": 2}
OFF, ON = {"sequence_parallel": False}, {"sequence_parallel": True}


def planned(folder, model, parallel=TENSOR, **sections):
    write_config(folder / "model", model)
    return plan_for(folder, parallel, init="random", **sections)


def decision_of(plan):
    return next(each for each in plan.decisions if each.subject == "sequence_parallel")


def summed_in_first_block(plan):
    names = (each.name for each in plan.layout.parameters if Axis.TENSOR in each.summed_over)
    return {name.removeprefix("model.layers.0.") for name in names if ".layers.1." not in name}


def test_it_is_on_under_tensor_and_leaves_the_job_id(tmp_path):
    split, whole = planned(tmp_path, "llama"), planned(tmp_path, "llama", sharding=OFF)
    assert decision_of(split).choice == "on"
    assert whole.layout.sequence is None
    assert split.job_id == whole.job_id
    assert summed_in_first_block(whole) == set()
    norms = {"input_layernorm.weight", "post_attention_layernorm.weight"}
    assert summed_in_first_block(split) == {*norms, "self_attn.o_proj.bias"}


def test_the_replicated_factors_of_lora_are_summed(tmp_path):
    plan = planned(tmp_path, "llama", adapter=LORA | {"targets": ["up_proj", "down_proj"]})
    assert summed_in_first_block(plan) == {"mlp.up_proj.lora_A.default.weight", "mlp.down_proj.lora_B.default.weight"}


def test_experts_and_their_router_see_all_tokens(tmp_path):
    plan = planned(tmp_path, "qwen3_moe")
    assert plan.layout.sequence.scattering == {"model.layers.0.self_attn", "model.layers.1.self_attn"}
    assert not any(name.startswith("mlp") for name in summed_in_first_block(plan))


GEMMA4 = {"model_type": "gemma4_text", "head_dim": 8, "hidden_size_per_layer_input": 8, "tie_word_embeddings": True}


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "phi3", "resid_pdrop": 0.1}, "resid_pdrop"),
        pytest.param(GEMMA4, "reads more than its own input", marks=pytest.mark.slow),
    ],
)
def test_a_model_that_cannot_be_split_goes_without_and_says_why(tmp_path, changes, reason):
    plan = planned(tmp_path, CONFIGS["llama"] | changes, sharding=ON)
    assert plan.layout.sequence is None
    assert decision_of(plan).choice == "off"
    assert reason in decision_of(plan).reason
    assert [each.code for each in plan.diagnostics if reason in each.message] == ["cannot-honour"]


def test_it_has_no_effect_without_tensor(tmp_path):
    plan = planned(tmp_path, "llama", {"shard": 2}, sharding=ON)
    assert plan.layout.sequence is None
    assert [each.code for each in plan.diagnostics if "sequence_parallel" in each.message] == ["option-without-effect"]


def test_reduce_scatters_replace_the_blocks_all_reduces(tmp_path):
    plan = planned(tmp_path, "llama", train={"batch_size": 1})
    calls = {each.collective: each.calls for each in plan.speed.traffic}
    # Two blocks of two sublayers, in both passes. The embedding and the head add one of each of the others.
    assert calls == {"reduce_scatter": 8, "all_gather": 10, "all_reduce": 2}


@pytest.mark.parametrize(
    "sections",
    [
        {},
        pytest.param({"adapter": {"scheme": "adapter"}}, marks=pytest.mark.slow),
        pytest.param({"train": {"batch_size": 8, "activation_checkpointing": True}}, marks=pytest.mark.slow),
    ],
)
def test_the_estimate_is_lower_and_agrees_with_a_traced_step(tmp_path, sections):
    sections = {"train": {"batch_size": 8}} | sections
    model = CONFIGS["llama"] | {"num_hidden_layers": 8}
    split, whole = planned(tmp_path, model, **sections), planned(tmp_path, model, sharding=OFF, **sections)
    assert split.memory.peak_bytes < 0.95 * whole.memory.peak_bytes
    assert split.memory.peak_bytes == pytest.approx(traced_peaks(split, tmp_path)[0], rel=0.05)
