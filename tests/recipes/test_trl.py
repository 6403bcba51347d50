"""What the YAML of a TRL script becomes."""

import pytest

from tests.recipes.samples import TRL, at

UNMARKED = {key: value for key, value in TRL.items() if key != "packing"}
TRANSLATIONS = [
    (TRL,
     {"train.optimizer.lr": 2e-5, "data.max_length": 1024, "data.train_on": "all_but_prompts", "precision": "bf16"}),
    (TRL | {"assistant_only_loss": True}, {"data.train_on": None}),
    (TRL | {"completion_only_loss": False}, {"data.train_on": "all"}),
    (TRL | {"packing": True, "max_length": 10}, {"train.batch_tokens": 320}),
    (TRL | {"eval_strategy": "epoch"}, {"data.eval": {"path": "hf://datasets/owner/rows", "split": "test"}}),
    (TRL | {"use_peft": True, "lora_target_modules": ["all-linear"]},
     {"adapter": {"scheme": "lora", "rank": 16, "alpha": 32, "dropout": 0.05, "targets": ["all-linear"]}}),
    (TRL | {"datasets": [{"path": "a/b"}, {"path": "c/d", "name": "e"}], "test_split_size": 0.1},
     {"data.sources.1": {"path": "hf://datasets/c/d", "subset": "e"}, "data.eval.fraction": 0.1}),
    (UNMARKED | {"beta": 0.5}, {"objective": {"name": "dpo", "beta": 0.5}, "train.optimizer.lr": 1e-6}),
    (UNMARKED | {"loss_type": "ipo"}, {"objective.loss": "ipo", "objective.length_normalized": True}),
    (UNMARKED | {"beta": 0.5, "desirable_weight": 2}, {"objective.name": "kto", "data.shuffle": False}),
    (UNMARKED | {"center_rewards_coefficient": 0.01}, {"objective.name": "reward", "data.overflow": "drop"}),
]  # fmt: skip


@pytest.mark.parametrize(("recipe", "expected"), TRANSLATIONS)
def test_keys_are_translated(here, recipe, expected):
    spec = here.spec(recipe)
    assert {path: at(spec, path) for path in expected} == expected


@pytest.mark.parametrize("override", ["objective=dpo", "objective.name=dpo"])
def test_the_script_can_be_named_where_no_key_tells_it(here, override):
    assert here.remarks(UNMARKED, "warning") == ["no key says which of TRL's scripts this is for, so it is read as sft"]
    named = here.read(UNMARKED, override)
    assert (named.content["objective"]["name"], named.content["train"]["optimizer"]["lr"]) == ("dpo", 1e-6)
    assert named.remarks == ()


@pytest.mark.parametrize(("keys", "words"), [({"loss_type": "hinge"}, "hinge"), ({"num_generations": 4}, "online")])
def test_what_cannot_be_kept_is_an_error(here, keys, words):
    (error,) = here.errors(UNMARKED | keys)
    assert words in error.message
