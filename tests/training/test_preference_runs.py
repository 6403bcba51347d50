"""Whole runs of the preference objectives: the reference, the metrics, resuming and the export."""

import math
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from peft import AutoPeftModelForSequenceClassification
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from shardplan import ShardplanError, apply_plan, compile_spec, load_adapted
from shardplan.data.examples import IGNORED, Example
from shardplan.data.preferences import Answer, Preference
from shardplan.runtime.parallel.control import on_first_rank
from shardplan.training import reference
from shardplan.training.loop import train
from shardplan.training.objectives import objective_for
from shardplan.training.reference_files import read_references
from tests.damage import zero_the_middle
from tests.jobs import LORA, plan_for, save_model, spec_for, write_rows
from tests.runs import assert_same_run, column, metrics_in, save_tokenizer

pytestmark = pytest.mark.ranks(2)

PAIRS = [
    {"prompt": f"is {at} " + "so " * (at % 4), "chosen": "yes" * (1 + at % 3), "rejected": "no!"} for at in range(14)
]
HELD_OUT = [{"prompt": f"was {at} so ", "chosen": "yes", "rejected": "no!" * (1 + at % 2)} for at in range(5)]
SHARD = {"shard": 2}


def project(folder, model="llama"):
    def write():
        save_model(folder / "model", model)
        save_tokenizer(folder / "model")
        write_rows(folder / "train.jsonl", PAIRS)
        write_rows(folder / "valid.jsonl", HELD_OUT)

    on_first_rank(write)
    return folder


def run(folder, objective, parallel=SHARD, output="out", adapter=None, evaluation="valid.jsonl", **settings):
    settings = {"batch_size": 3, "steps": 4, "optimizer": {"lr": 0.003}, **settings}
    data = {"path": "train.jsonl", "eval": {"path": evaluation}}
    train(
        plan_for(folder, parallel, objective=objective, adapter=adapter, data=data, train=settings, output=output),
        folder,
    )
    dist.barrier()
    return folder / output


@torch.no_grad()
def log_probs(model, folder, rows):
    """(rows, 2). The tokenizer has a token for each character, after BOS."""
    tokenizer, found = AutoTokenizer.from_pretrained(folder / "model"), []
    for row in rows:
        for side in ("chosen", "rejected"):
            ids = torch.tensor(tokenizer.encode(row["prompt"] + row[side] + "</s>"))
            by_token = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
            found.append(by_token[len(row["prompt"]) :].sum())
    return torch.stack(found).view(-1, 2)


def counting_references():
    return mock.patch.object(reference, "reference_log_probs", wraps=reference.reference_log_probs)


def examples_in(counted):
    return [len(call.args[2].lengths) for call in counted.call_args_list]


def test_the_metrics_are_those_of_the_export_against_the_model_that_it_started_from(tmp_path):
    out = run(project(tmp_path, "gpt2"), "dpo")  # which has dropout
    base, trained = (AutoModelForCausalLM.from_pretrained(each / "model") for each in (tmp_path, out))
    rewards = 0.1 * (log_probs(trained, tmp_path, HELD_OUT) - log_probs(base, tmp_path, HELD_OUT))
    margins, (first, *_, last) = rewards[:, 0] - rewards[:, 1], metrics_in(out)
    assert (first["loss"], first["margin"]) == pytest.approx((math.log(2), 0), abs=1e-5)
    expected = {
        "eval_loss": -margins.sigmoid().log().mean(),
        "eval_accuracy": (margins > 0).float().mean(),
        "eval_margin": margins.mean(),
        "eval_chosen_reward": rewards[:, 0].mean(),
        "eval_rejected_reward": rewards[:, 1].mean(),
    }
    assert {name: last[name] for name in expected} == pytest.approx(
        {k: v.item() for k, v in expected.items()}, abs=1e-4
    )
    assert last["eval_margin"] > 0.1
    assert trained.config.resid_pdrop == 0.1
    assert "Objective: dpo (beta 0.1, loss sigmoid)" in (out / "model/README.md").read_text()


@pytest.mark.parametrize(
    ("objective", "after", "adapter"),
    [
        ("dpo", {"pipeline": 2}, None),
        ("kto", {"context": 2}, LORA),
        pytest.param("kto", {"tensor": 2}, None, marks=pytest.mark.slow),
    ],
)
def test_a_run_goes_on_with_its_stored_reference_on_any_layout(tmp_path, objective, after, adapter):
    whole = run(project(tmp_path), objective, output="whole", adapter=adapter)
    with counting_references() as counted:
        run(tmp_path, objective, adapter=adapter, steps=2)
        out = run(tmp_path, objective, after, adapter=adapter)
    # Each time the examples that the new steps take, and the evaluation's once.
    assert examples_in(counted) == [6, 10 if objective == "kto" else 5, 6]
    assert_same_run(out, whole, exactly=False)
    assert column(out, "margin") == pytest.approx(column(whole, "margin"), abs=1e-4)


def test_a_lost_or_damaged_reference_is_computed_again_from_the_starting_weights(tmp_path):
    whole, out = run(project(tmp_path), "dpo", output="whole"), run(tmp_path, "dpo", steps=2)
    on_first_rank(lambda: zero_the_middle(out / "reference/training.safetensors"))
    on_first_rank(lambda: (out / "reference/evaluation.safetensors").unlink())
    assert_same_run(run(tmp_path, "dpo"), whole)
    assert column(out, "eval_loss")[-1] == column(whole, "eval_loss")[-1]
    run(tmp_path, "dpo", evaluation="train.jsonl", steps=5)
    stored = read_references(out / "reference/evaluation.safetensors").values
    expected = log_probs(AutoModelForCausalLM.from_pretrained(tmp_path / "model"), tmp_path, PAIRS)
    torch.testing.assert_close(torch.from_numpy(stored), expected)


def test_the_reference_includes_the_adapter_that_training_starts_from(tmp_path):
    first = run(project(tmp_path), "simpo", output="first", adapter=LORA)
    continued = {**LORA, "init_from": "first/model"}
    out = run(tmp_path, "dpo", adapter=continued, steps=2)
    stored = torch.from_numpy(read_references(out / "reference/evaluation.safetensors").values)
    torch.testing.assert_close(stored, log_probs(load_adapted(first / "model"), tmp_path, HELD_OUT))
    assert column(out, "loss")[0] == pytest.approx(math.log(2), abs=1e-5)
    dist.barrier()  # the other rank may still be reading that adapter
    on_first_rank(lambda: shutil.copytree(out / "model", first / "model", dirs_exist_ok=True))
    with pytest.raises(ShardplanError, match="weights that this run started from have changed"):
        run(tmp_path, "dpo", adapter=continued)
    on_first_rank(lambda: (out / "reference/training.safetensors").unlink())
    with pytest.raises(ShardplanError, match="weights that this run started from have changed"):
        run(tmp_path, "dpo", adapter=continued)


LOADERS = {
    "transformers": AutoModelForSequenceClassification.from_pretrained,
    "peft": lambda folder: AutoPeftModelForSequenceClassification.from_pretrained(folder, num_labels=1),
    "shardplan": lambda folder: load_adapted(folder / "adapter"),
}


@pytest.mark.parametrize(
    ("model", "adapter", "parallel", "library"),
    [
        ("llama", None, SHARD, "transformers"),
        pytest.param("tied_llama", None, {"pipeline": 2}, "transformers", marks=pytest.mark.slow),
        ("llama", {**LORA, "merge": True}, {"tensor": 2}, "transformers"),
        ("llama", LORA, SHARD, "peft"),
        pytest.param("granitemoe", None, SHARD, "shardplan", marks=pytest.mark.slow),
    ],
)
def test_an_exported_reward_model_gives_the_scores_that_were_trained(tmp_path, model, adapter, parallel, library):
    out = run(project(tmp_path, model), "reward", parallel, adapter=adapter)
    assert f"library_name: {library}" in (out / "model/README.md").read_text()
    scorer, tokenizer = LOADERS[library](out / "model"), AutoTokenizer.from_pretrained(out / "model")
    for side in ("chosen", "rejected"):
        rows = (tokenizer(row["prompt"] + row[side] + "</s>", return_tensors="pt").input_ids for row in HELD_OUT)
        scores = torch.stack([scorer(ids).logits.flatten()[-1] for ids in rows])
        assert scores.mean().item() == pytest.approx(column(out, f"eval_{side}_reward")[-1], abs=1e-4)


def test_a_reward_model_goes_on_with_a_saved_head_or_gets_a_new_one_and_never_loses_one(tmp_path):
    first = run(project(tmp_path), "reward", output="first", adapter=LORA)
    barely = {"steps": 1, "optimizer": {"lr": 1e-9}}
    again = run(tmp_path, "reward", adapter={**LORA, "init_from": "first/model"}, **barely)
    assert column(again, "eval_margin")[-1] == pytest.approx(column(first, "eval_margin")[-1], abs=1e-4)
    run(tmp_path, "simpo", output="tuned", adapter=LORA, **barely)
    new = run(tmp_path, "reward", output="new", adapter={**LORA, "init_from": "tuned/model"}, **barely)
    assert column(new, "loss")[0] == pytest.approx(column(first, "loss")[0], abs=1e-4)
    run(tmp_path, "reward", output="whole", **barely)
    (refusal,) = compile_spec(spec_for(source="whole/model", objective="reward"), tmp_path).failure()
    assert "scoring head would be replaced" in refusal.message


def test_a_shared_prompt_goes_through_the_layers_once(tmp_path):
    sharded = apply_plan(plan_for(project(tmp_path), SHARD, objective="dpo"), tmp_path)
    sides = (Example([*range(3, 13), last], [IGNORED] * 10 + [last]) for last in (20, 21))
    batch = objective_for(sharded).collate([Preference(tuple(Answer((each,)) for each in sides))], sharded.ranks.device)
    assert batch.input_ids.tolist() == [[*range(3, 13), 20, 21]]
    assert batch.position_ids.tolist() == [[*range(10), 10, 10]]
