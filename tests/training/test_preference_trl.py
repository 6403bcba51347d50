"""Each preference objective's loss against TRL's trainer, on the same tiny model and rows."""

from unittest import mock

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from tests.jobs import plan_for, save_model, write_rows
from tests.runs import column, save_tokenizer

pytestmark = [pytest.mark.ranks(1), pytest.mark.slow]

# The chosen answers have one length, so that TRL's mean over their tokens is the papers' mean over the pairs.
PAIRS = [{"prompt": "is it " * (1 + at % 3), "chosen": f"yes {at}", "rejected": "no" * (1 + at)} for at in range(6)]
LABELLED = [{"prompt": f"is {at} ", "completion": "ab" * (1 + at % 3), "label": at % 3 > 0} for at in range(6)]
STEPS, RATE = 4, 0.02


def our_losses(folder, objective, rows, rate=RATE, steps=STEPS):
    from shardplan.training.loop import train

    save_model(folder / "model", "llama")
    save_tokenizer(folder / "model")
    write_rows(folder / "rows.jsonl", rows)
    settings = {"batch_size": 6, "steps": steps, "optimizer": {"name": "sgd", "lr": rate}, "clip": {"max_norm": 1}}
    train(plan_for(folder, objective=objective, data={"path": "rows.jsonl"}, train=settings, output="out"), folder)
    return column(folder / "out", "loss")


def their_losses(folder, trainer, config, rows, model=None, **settings):
    tokenizer = AutoTokenizer.from_pretrained(folder / "model", pad_token="<unk>")
    arguments = config(
        output_dir=str(folder / "trl"), per_device_train_batch_size=6, max_steps=STEPS, learning_rate=RATE, optim="sgd",
        lr_scheduler_type="constant", bf16=False, use_cpu=True, logging_steps=1, save_strategy="no", report_to="none",
        gradient_checkpointing=False, **settings,
    )  # fmt: skip
    model = model or AutoModelForCausalLM.from_pretrained(folder / "model")
    running = trainer(model=model, args=arguments, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)
    running.train()
    return [each["loss"] for each in running.state.log_history if "loss" in each]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"beta": 0.3}, {"beta": 0.3}),
        ({"loss": "ipo", "length_normalized": True}, {"loss_type": ["ipo"]}),
        ({"sft_weight": 0.5}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]}),
    ],
)
def test_dpo(tmp_path, ours, theirs):
    from trl import DPOConfig, DPOTrainer

    found = our_losses(tmp_path, {"name": "dpo", **ours}, PAIRS)
    assert found == pytest.approx(their_losses(tmp_path, DPOTrainer, DPOConfig, PAIRS, **theirs), rel=1e-4)


def test_simpo(tmp_path):
    from trl.experimental.cpo import CPOConfig, CPOTrainer

    found = our_losses(tmp_path, "simpo", PAIRS)
    settings = {"loss_type": "simpo", "cpo_alpha": 0, "beta": 2, "simpo_gamma": 0.5}
    assert found == pytest.approx(their_losses(tmp_path, CPOTrainer, CPOConfig, PAIRS, **settings), rel=1e-4)


def test_orpo_where_there_is_no_prompt_for_trl_to_train_on(tmp_path):
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    rows = [{**row, "prompt": ""} for row in PAIRS]
    found = our_losses(tmp_path, {"name": "orpo", "beta": 0.5}, rows)
    assert found == pytest.approx(their_losses(tmp_path, ORPOTrainer, ORPOConfig, rows, beta=0.5), rel=1e-4)


def test_kto_with_the_rows_reversed_since_trl_takes_the_answer_before(tmp_path):
    from trl import KTOConfig, KTOTrainer

    settings = {"beta": 0.5, "desirable_weight": 2}
    found = our_losses(tmp_path, {"name": "kto", **settings}, LABELLED)
    with mock.patch.object(Dataset, "shuffle", lambda rows, **_: rows):
        expected = their_losses(tmp_path, KTOTrainer, KTOConfig, LABELLED[::-1], **settings)
    assert found == pytest.approx(expected, rel=1e-4)


def test_reward_from_the_same_head(tmp_path):
    from trl import RewardConfig, RewardTrainer

    rows = [{**row, "margin": at / 4} for at, row in enumerate(PAIRS)]
    objective = {"name": "reward", "center_weight": 0.1}
    our_losses(tmp_path, objective, rows, steps=1)
    start = AutoModelForSequenceClassification.from_pretrained(tmp_path / "out/model", dtype=torch.float32)
    found = our_losses(tmp_path, objective, rows, steps=1 + STEPS)[1:]
    expected = their_losses(tmp_path, RewardTrainer, RewardConfig, rows, start, center_rewards_coefficient=0.1)
    assert found == pytest.approx(expected, rel=1e-4)
