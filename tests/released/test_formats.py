"""What a release wrote still opens: a tiny Llama's lock file, a LoRA plan for it, and that run's first checkpoint."""

import json
import shutil
from pathlib import Path

import pytest

from shardplan import check_file, compile_file
from tests.jobs import shardplan


@pytest.fixture(params=["format-1"])
def stored(request, tmp_path):
    return shutil.copytree(Path(__file__).parent / request.param, tmp_path / "job")


def test_the_plan_opens(stored):
    assert check_file(stored / "plan.json").unwrap().summary.trainable_parameters == 256


def test_the_lock_file_compiles_and_the_run_goes_on(stored):
    spec = stored / "job.yaml"
    spec.write_text(spec.read_text().replace("steps: 1", "steps: 2"))
    assert (
        compile_file(spec, stored / "longer.json").unwrap().job_id == check_file(stored / "plan.json").unwrap().job_id
    )
    result = shardplan("run", stored / "longer.json")
    assert result.returncode == 0, result.stderr
    assert "resuming after step 1" in result.stderr
    assert [json.loads(line)["step"] for line in (stored / "out/metrics.jsonl").read_text().splitlines()] == [1, 2]
