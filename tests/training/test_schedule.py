"""The rate of each step, against transformers' schedulers."""

from types import SimpleNamespace

import pytest
import torch
from pydantic import ValidationError
from transformers import get_scheduler

from shardplan import compile_plan
from shardplan.runtime.schedule import rate_factor
from shardplan.schemas.spec.train import Schedule
from tests.compiler import graphs

RATE, STEPS = 0.01, 20


def rates(steps=STEPS, **schedule):
    training = SimpleNamespace(schedule=Schedule(**schedule), learning_rate=RATE)
    return [RATE * rate_factor(training, step, steps) for step in range(1, (steps or STEPS) + 1)]


def rates_of_transformers(name, warmup, **options):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=RATE)
    scheduler = get_scheduler(name, optimizer, warmup, STEPS, options)
    found = []
    for _ in range(STEPS):
        found += scheduler.get_last_lr()
        optimizer.step(), scheduler.step()
    return found


def compiled(**train):
    return compile_plan(graphs.job(train=train), graphs.decoder())


@pytest.mark.parametrize("warmup", [0, 3, 25])
@pytest.mark.parametrize("name", ["constant", "linear", "cosine"])
def test_without_a_minimum_the_rates_are_exactly_those_of_transformers(name, warmup):
    theirs = "constant_with_warmup" if name == "constant" else name
    assert rates(name=name, warmup_steps=warmup) == rates_of_transformers(theirs, warmup)


@pytest.mark.parametrize("warmup", [0, 3])
@pytest.mark.parametrize(
    ("schedule", "name", "options"),
    [
        ({"name": "cosine", "min_lr": 0.002}, "cosine_with_min_lr", {"min_lr": 0.002}),
        ({"name": "linear", "min_lr": 0.002}, "polynomial", {"lr_end": 0.002, "power": 1}),
        ({"name": "wsd"}, "warmup_stable_decay", {"num_decay_steps": 2}),
        ({"name": "wsd", "decay_ratio": 0.33}, "warmup_stable_decay", {"num_decay_steps": 7}),
        (
            {"name": "wsd", "decay_steps": 5, "min_lr": 0.002},
            "warmup_stable_decay",
            {"num_decay_steps": 5, "min_lr_ratio": 0.2},
        ),
    ],
)
def test_a_minimum_and_wsd_match_transformers(schedule, name, options, warmup):
    expected = rates_of_transformers(name, warmup, **options)
    assert rates(**schedule, warmup_steps=warmup) == pytest.approx(expected, rel=1e-12)


def test_a_decay_that_does_not_fit_starts_from_the_full_rate_after_the_warm_up():
    schedule = {"name": "wsd", "warmup_steps": 4, "decay_steps": 100}
    assert rates(**schedule) == pytest.approx(rates(name="cosine", warmup_steps=4))
    assert [each.code for each in compiled(steps=STEPS, schedule=schedule).unwrap().diagnostics] == ["long-decay"]


@pytest.mark.parametrize("warmup", [{"warmup_steps": 5}, {"warmup_ratio": 0.03}])
@pytest.mark.parametrize("name", ["constant", "linear", "cosine", "wsd"])
def test_a_run_of_one_step_has_no_warm_up(name, warmup):
    assert rates(1, name=name, **warmup) == [RATE]
    assert rates(2, name=name, **warmup)[0] == 0
    assert compiled(steps=1, schedule={"name": name, **warmup}).unwrap().diagnostics == ()


def test_a_run_of_unknown_length_keeps_its_warm_up():
    assert rates(None, warmup_steps=2)[:4] == [0, RATE / 2, RATE, RATE]


@pytest.mark.parametrize(
    ("schedule", "words"),
    [({"min_lr": 1e-6}, "never decays"), ({"name": "cosine", "min_lr": 0.1}, "above the learning rate of 2e-05")],
)
def test_a_minimum_that_cannot_apply_is_refused(schedule, words):
    (found,) = compiled(schedule=schedule).failure()
    assert found.path == "train.schedule.min_lr" and words in found.message


@pytest.mark.parametrize(
    "schedule",
    [
        {"name": "wsd", "decay_steps": 2, "decay_ratio": 0.1},
        {"name": "cosine", "decay_steps": 2},
        {"decay_ratio": 0.1},
        {"name": "wsd", "decay_ratio": 1.5},
    ],
)
def test_a_decay_that_cannot_apply_is_refused(schedule):
    with pytest.raises(ValidationError, match="decay_"):
        Schedule(**schedule)


def test_each_setting_makes_another_job():
    changes = [{}, {"min_lr": 1e-6}, {"decay_steps": 3}, {"decay_ratio": 0.5}]
    assert len({compiled(schedule={"name": "wsd", **each}).unwrap().job_id for each in changes}) == len(changes)
