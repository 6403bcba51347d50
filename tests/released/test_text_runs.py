"""Half-done runs of format 1 on text and chat rows. `*.metrics.jsonl` is what that release reached from them."""

import json
import shutil
from pathlib import Path

import pytest

from shardplan import compile_file
from tests.jobs import shardplan


@pytest.fixture
def jobs(tmp_path):
    return shutil.copytree(Path(__file__).parent / "format-1-text", tmp_path / "jobs")


def assert_ends_as_released(jobs, name, file):
    result = shardplan("run", jobs / file)
    assert result.returncode == 0 and "resuming after step 2" in result.stderr, result.stderr
    ours, released = (
        [json.loads(line) for line in each.read_text().splitlines()]
        for each in (jobs / "runs" / name / "metrics.jsonl", jobs / f"{name}.metrics.jsonl")
    )
    assert [each["tokens"] for each in ours] == [each["tokens"] for each in released]
    assert [each["loss"] for each in ours] == pytest.approx([each["loss"] for each in released], rel=1e-5)
    return result.stderr


def test_a_plan_without_a_tokenizer_is_still_what_its_spec_compiles_to(jobs):
    assert compile_file(jobs / "same.yaml", jobs / "same.plan.json", only_check=True).ok


def test_a_run_whose_tokens_come_out_the_same_needs_no_stored_ones(jobs):
    shutil.rmtree(jobs / "runs/same/.tokens")
    assert "would differ" not in assert_ends_as_released(jobs, "same", "same.plan.json")


def test_a_run_that_would_be_labelled_differently_goes_on_from_its_stored_tokens(jobs):
    said = assert_ends_as_released(jobs, "relabelled", "relabelled.yaml")
    assert "a new run's tokens or labels would differ" in said


def test_its_stored_tokens_do_not_hide_that_the_rows_changed(jobs):
    (jobs / "relabelled.jsonl").write_text('{"text": "other"}\n')
    result = shardplan("prepare", jobs / "relabelled.plan.json")
    assert result.returncode == 1 and "rows or the tokenizer have changed" in result.stderr


def test_without_them_it_is_refused_and_can_be_exported(jobs):
    shutil.rmtree(jobs / "runs/relabelled/.tokens")
    result = shardplan("prepare", jobs / "relabelled.plan.json")
    assert result.returncode == 1 and "stored tokens were deleted" in result.stderr
    assert shardplan("export", jobs / "relabelled.plan.json", "-o", jobs / "saved").returncode == 0
    assert (jobs / "saved/model.safetensors").exists()
