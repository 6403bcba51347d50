"""What the compiler makes of a preference objective."""

import pytest

from shardplan import compile_spec
from shardplan.verification.peak_memory import traced_peaks
from tests.jobs import LORA, plan_for, spec_for, untraced, write_config

WIDE = {"hidden_size": 256, "intermediate_size": 768, "vocab_size": 8192, "max_position_embeddings": 1024}


@pytest.fixture
def folder(tmp_path):
    with untraced():
        yield write_config(tmp_path / "model", "llama").parent


def test_a_micro_batch_has_room_for_both_sides_and_the_rate_is_lower(folder):
    settings = {"data": {"path": "a", "max_length": 40}, "train": {"batch_size": 1}}
    plans = {name: plan_for(folder, objective=name, **settings) for name in ("sft", "dpo", "kto", "reward")}
    found = {name: (plan.micro_batch_tokens, plan.training.learning_rate) for name, plan in plans.items()}
    assert found == {"sft": (40, 2e-5), "dpo": (80, 1e-6), "kto": (40, 1e-6), "reward": (80, 2e-5)}
    assert plans["sft"].job_id == plan_for(folder, **settings).job_id
    assert len({plan.job_id for plan in plans.values()}) == len(plans)


def test_a_reward_model_trains_all_but_the_head_for_tokens_unless_it_has_an_adapter(folder):
    def frozen(**sections):
        parameters = plan_for(folder, objective="reward", **sections).layout.parameters
        return {each.name for each in parameters if not each.trainable}, {each.name for each in parameters}

    assert frozen()[0] == {"lm_head.weight"}
    alone, every = frozen(adapter={"scheme": "mlp_head"})
    assert every - alone == {"score.weight"}


@pytest.mark.parametrize(
    ("sections", "path"),
    [
        ({"objective": "dpo", "adapter": {"scheme": "mlp_head"}}, "adapter.scheme"),
        ({"objective": "reward", "adapter": {"scheme": "mlp_head", "out_features": 2}}, "adapter.out_features"),
        ({"objective": "kto", "data": {"path": "a", "overflow": "split"}}, "data.overflow"),
        (
            {"objective": "orpo", "data": {"path": "a", "max_length": 40}, "train": {"batch_tokens": 79}},
            "train.batch_tokens",
        ),
    ],
)
def test_what_cannot_work_is_an_error_at_its_key(folder, sections, path):
    assert [each.path for each in compile_spec(spec_for(**sections), folder).failure()] == [path]


@pytest.mark.parametrize(
    ("objective", "adapter", "parallel"),
    [
        ("dpo", None, {"shard": 2}),
        pytest.param("simpo", LORA, {"context": 2}, marks=pytest.mark.slow),
        ("kto", LORA, {}),
        ("reward", None, {"shard": 2}),
    ],
)
def test_the_estimate_is_close_to_a_traced_step(tmp_path, objective, adapter, parallel):
    write_config(tmp_path / "model", "llama", **WIDE, num_hidden_layers=8)
    sections = {"data": {"path": "a", "max_length": 512}, "train": {"batch_size": 6, "micro_batch_tokens": 3072}}
    plan = plan_for(tmp_path, parallel, objective=objective, adapter=adapter, **sections)
    assert plan.memory.peak_bytes == pytest.approx(traced_peaks(plan, tmp_path)[0], rel=0.05)
