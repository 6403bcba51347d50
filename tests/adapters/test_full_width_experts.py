"""A QLoRA run that left its experts at full width, met by a spec that quantises them."""

from pathlib import Path

import pytest

from shardplan import ShardplanError, check_file
from shardplan.training.job_record import job_of
from shardplan.training.output import Output

JOBS = Path(__file__).parents[1] / "released/format-1-jobs"
SPEC = JOBS / "lora-experts-merge.yaml"
# What `scheme: qlora` gave for this spec before it quantised experts.
EARLIER_JOB_ID = "26bec364aeb53b9189277b87f58da71156720161a369f4553d9c29f4c1b6f41a"


def record_of(output, *overrides):
    plan = check_file(SPEC, overrides=["adapter.scheme=qlora", *overrides]).unwrap()
    return job_of(plan, JOBS, output.folder)


def test_the_refusal_names_the_key_that_gives_the_earlier_job(tmp_path):
    output = Output(tmp_path)
    earlier = record_of(output, "adapter.quantize_experts=false")
    assert earlier.job_id == EARLIER_JOB_ID
    output.claim(earlier)
    output.model.mkdir()
    with pytest.raises(ShardplanError) as refusal:
        output.claim(record_of(output))
    assert refusal.value.diagnostics[0].hint.endswith("quantize_experts: false")
    output.claim(earlier)
