"""Varied jobs of format 1, each with the plan that its release compiled, and some with the run that it left half done.

`finished/` holds the weights and metrics that the release itself reached from those checkpoints.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from shardplan import ShardplanError, check_file, compile_file, load_adapted, read_spec
from shardplan.training.job_record import job_of
from shardplan.training.output import Output
from tests.jobs import shardplan

JOBS = Path(__file__).parent / "format-1-jobs"


@pytest.mark.parametrize("name", sorted(spec.stem for spec in JOBS.glob("*.yaml")))
def test_the_plan_opens_and_is_what_its_spec_still_compiles_to(name):
    file = JOBS / f"{name}.plan.json"
    stored, opened = json.loads(file.read_text()), check_file(file)
    assert opened.ok, opened.diagnostics
    # This compares the fingerprints: the layout, the kernels and all else that would run.
    compiled = compile_file(JOBS / f"{name}.yaml", file, only_check=True)
    assert compiled.ok, compiled.diagnostics
    if stored["kind"] == "plan":
        assert opened.plan.job_id == compiled.plan.job_id == stored["job_id"]
        assert compiled.plan.layout.mesh.model_dump() == stored["layout"]["mesh"]


def losses_in(folder):
    return [json.loads(line)["loss"] for line in (folder / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("name", sorted(run.name for run in (JOBS / "finished").iterdir()))
def test_a_half_done_run_resumes_to_the_same_weights(name, tmp_path):
    jobs = shutil.copytree(JOBS, tmp_path / "jobs")
    result = shardplan("run", jobs / f"{name}.plan.json")
    assert result.returncode == 0, result.stderr
    assert "resuming after step 2" in result.stderr
    run, finished = jobs / "runs" / name, jobs / "finished" / name
    # Another CPU rounds in another way. On the one that made them, they are equal.
    assert losses_in(run) == pytest.approx(losses_in(finished), rel=1e-5)
    (weights,) = finished.glob("*.safetensors")
    torch.testing.assert_close(load_file(run / "model" / weights.name), load_file(weights), rtol=1e-4, atol=1e-5)


def test_an_exported_adapter_loads():
    base = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(JOBS / "models/gpt2"))
    adapted = load_adapted(JOBS / "exported-adapter", base=base)
    saved = load_file(JOBS / "exported-adapter/shardplan_adapter.safetensors")
    trained = {name: each for name, each in adapted.named_parameters() if each.requires_grad}
    torch.testing.assert_close(trained, saved, rtol=0, atol=0)


def output_of(jobs, name):
    return Output(jobs / "runs" / name)


def record_of(jobs, name, spec=None):
    """The record that a run of the spec would compare with its folder's."""
    if spec is not None:
        (jobs / f"{name}.yaml").write_text(spec)
    return job_of(check_file(jobs / f"{name}.yaml").unwrap(), jobs, output_of(jobs, name).folder)


def test_a_released_run_folder_keeps_its_record_and_names_only_what_changed(tmp_path):
    jobs, name = shutil.copytree(JOBS, tmp_path / "jobs"), "tensor-adapter-list"
    output, record = output_of(jobs, name), jobs / "runs" / name / "job.json"
    stored = record.read_bytes()
    output.claim(record_of(jobs, name))
    assert record.read_bytes() == stored
    reseeded = (jobs / f"{name}.yaml").read_text().replace("train:\n", "train:\n  seed: 1\n")
    with pytest.raises(ShardplanError, match=r"another job: train.seed was 0 and is 1 \("):
        output.claim(record_of(jobs, name, reseeded))


@pytest.mark.parametrize(
    ("name", "section", "change", "named"),
    [
        ("lock-unet-sdlora", "data", {"resolution": 24}, "data.resolution was .* and is 24"),
        ("lora-head-logits", "adapter", {"init_b": "normal"}, "the adapter's initialisation was"),
    ],
)
def test_a_setting_that_format_1_left_out_of_the_job_id_still_stops_a_resume(tmp_path, name, section, change, named):
    jobs = shutil.copytree(JOBS, tmp_path / "jobs")
    output, before = output_of(jobs, name), record_of(jobs, name)
    output.folder.mkdir()
    output.claim(before)
    output.model.mkdir()
    spec = read_spec(jobs / f"{name}.yaml").model_dump(mode="json", exclude_unset=True)
    after = record_of(jobs, name, json.dumps(spec | {section: spec[section] | change}))
    assert after.job_id == before.job_id
    output.claim(before)
    with pytest.raises(ShardplanError, match=named):
        output.claim(after)
    assert "The maths differs" in shardplan("diff", jobs / f"{name}.plan.json", jobs / f"{name}.yaml").stdout
