"""`compile --check` on a GPU plan whose kernels an upgrade would change."""

import json
import shutil
from pathlib import Path

import pytest

from shardplan import compile_file, load_plan
from shardplan.files.formats import write_record

RELEASED = Path(__file__).parent.parent / "released" / "format-1-jobs"


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    return shutil.copytree(RELEASED, tmp_path_factory.mktemp("released") / "jobs")


def plan_codes(jobs, plan="gpu-expert.plan.json", overrides=()):
    report = compile_file(jobs / "gpu-expert.yaml", jobs / plan, only_check=True, overrides=overrides)
    return [each.code for each in report.diagnostics if each.file == str(jobs / plan)]


def test_another_releases_kernels_are_only_a_note(jobs):
    assert plan_codes(jobs) == ["newer-kernels"]


@pytest.mark.parametrize("change", ["train.seed=5", "train.compile=true", "train.compile=false", "cluster.device=h200"])
def test_a_changed_spec_is_stale_all_the_same(jobs, change):
    stored = json.loads((jobs / "gpu-expert.plan.json").read_text())
    assert not stored["layout"]["compiled"]
    # The stored plan compiles nothing, which is also what `false` asks for.
    assert plan_codes(jobs, overrides=[change]) == ["newer-kernels" if change.endswith("false") else "plan-stale"]


def test_in_this_releases_plan_the_kernels_count(jobs):
    write_record(jobs / "rewritten.json", load_plan(jobs / "gpu-expert.plan.json"))
    assert plan_codes(jobs, "rewritten.json") == ["plan-stale"]
