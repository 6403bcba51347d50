"""What holds of compiling any job."""

import json
from collections import Counter
from pathlib import Path

from returns.result import Failure

from shardplan import compile_plan, verify_plan
from shardplan.compiler.identity import fingerprint_of
from shardplan.files.formats import parse_plan, to_json
from tests.compiler.job_strategies import for_every_job, jobs_with_mistakes
from tests.compiler.short_runs import for_all


@for_every_job
def test_a_valid_job_always_compiles_to_the_same_verified_plan(job):
    assert verify_plan(job.plan) == ()
    assert compile_plan(job.spec, job.lock) == job.result


@for_all(200, job=jobs_with_mistakes())
def test_any_other_job_gives_errors_with_hints_or_a_verified_plan(job):
    result = compile_plan(job.spec, job.lock)
    assert result == job.result
    if isinstance(result, Failure):
        assert any(found.severity == "error" for found in result.failure())
        assert all(found.path and found.message and found.hint for found in result.failure())
    else:
        assert verify_plan(result.unwrap()) == ()


@for_every_job
def test_a_plan_survives_json(job):
    text = to_json(job.plan)
    again = parse_plan(Path("plan.json"), json.loads(text))
    assert again == job.plan
    assert fingerprint_of(again) == job.plan.fingerprint
    assert to_json(again) == text


@for_every_job
def test_each_trained_parameter_is_in_one_group_and_only_matrices_decay(job):
    trained = {each.name: each for each in job.plan.layout.parameters if each.trainable}
    groups = job.plan.parameter_groups
    assert trained
    assert Counter(name for group in groups for name in group.parameters) == Counter(list(trained))
    optimizer = job.spec.train.optimizer
    own_decays = {each.weight_decay for each in optimizer.groups}
    for group in groups:
        for name in group.parameters:
            is_matrix = len(trained[name].shape) > 1
            assert group.weight_decay in {optimizer.weight_decay if is_matrix else 0, *own_decays}
