"""`shardplan export`: a checkpoint of any layout, exported by one process as the run itself would have."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from shardplan import ShardplanError, apply_plan, export_model, load_plan
from shardplan.data.examples import Example, StepBatch
from shardplan.files.formats import write_record
from shardplan.runtime.saving.checkpoints import save_checkpoint
from shardplan.training.export import export_checkpoint
from shardplan.training.job_record import job_of
from shardplan.training.objectives import objective_for
from shardplan.training.step import accumulate_gradients
from shardplan.training.token_rows import without_token_rows
from tests.adapters.models import IA3, MODELS, QLORA, lora
from tests.jobs import id_rows, shardplan
from tests.ranks import ROOT, run
from tests.token_records import new_tokens, plan_with_record, share_model_and_tokenizer

SHARD, MERGE = {"shard": 2}, {"merge": True}
SECTIONS = {"output": "out", "data": {"path": "absent.jsonl"}, "train": {"optimizer": {"lr": 0.01}}}
JOBS = {
    "full": ("llama", {"tensor": 2}, {"tokenizer": new_tokens(2), "precision": "bf16"}),
    "rows": ("tied_llama", SHARD, {"adapter": lora(), "untrained": (11,)}),
    "rows left out": ("tied_llama", SHARD, {"adapter": lora(), "untrained": (11,)}),
    "quantised": ("wide_llama", SHARD, {"adapter": QLORA | MERGE, "tokenizer": new_tokens(1), "precision": "bf16"}),
    "experts": ("granitemoe", {"shard": 2, "expert": 2}, {"adapter": lora() | MERGE, "init": "random"}),
    "buffers": ("deepseek", SHARD, {}),
    "whole matrices": ("llama", SHARD, {"adapter": IA3, "tokenizer": new_tokens(1)}),
}
GPUS = {"nodes": 4, "devices_per_node": 8, "device": "h100-80gb"}
EXPORT_EACH = """
import sys
from pathlib import Path
from shardplan import load_plan
from shardplan.training.export import export_checkpoint
for job in map(Path, sys.argv[1:]):
    export_checkpoint(load_plan(job / "plan.json"), job, job / "found", step=1)
"""


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {str(file.relative_to(folder)): file for file in files}


def assert_same_export(found, expected):
    found, expected = contents(found), contents(expected)
    assert found.keys() == expected.keys()
    for name in found:
        if name.endswith(".safetensors"):
            torch.testing.assert_close(load_file(found[name]), load_file(expected[name]), rtol=0, atol=0)
        else:
            assert found[name].read_bytes() == expected[name].read_bytes()


def save_two_steps(folder, plan):
    """Also exports the first, as `expected`."""
    sharded = apply_plan(plan, folder)
    batch = StepBatch.of([Example(row["input_ids"], row["input_ids"]) for row in id_rows(4)])
    for step in (1, 2):
        accumulate_gradients(sharded, objective_for(sharded), batch)
        sharded.step()
        save_checkpoint(sharded, folder / "out" / "checkpoints", step)
        if step == 1:
            export_model(sharded, folder / "expected", folder)


@pytest.mark.ranks(2)
def test_one_process_exports_what_the_ranks_did(tmp_path):
    for name, (model, parallel, sections) in JOBS.items():
        folder = tmp_path / name
        share_model_and_tokenizer(folder / "model", MODELS[model])
        plan = plan_with_record(folder, parallel, **SECTIONS, **sections)
        trained = without_token_rows(plan) if name == "rows left out" else plan
        save_two_steps(folder, trained)
        if dist.get_rank() == 0:
            write_record(folder / "out" / "job.json", job_of(trained, folder, folder / "out"))
            if name == "rows":
                plan = plan_with_record(folder, {"shard": 32}, cluster=GPUS, **SECTIONS, **sections)
            write_record(folder / "plan.json", plan)
    if dist.get_rank() > 0:
        return
    result = run([sys.executable, "-c", EXPORT_EACH, *(tmp_path / name for name in JOBS)], timeout=170)
    assert result.returncode == 0, result.stderr
    for name in JOBS:
        assert_same_export(tmp_path / name / "found", tmp_path / name / "expected")

    folder = tmp_path / "rows"
    for changes, problem in (
        ({"untrained": (12,)}, r"token rows was \[11\] and is \[12\]"),
        ({}, r"token rows was \[11\] and is not set"),
        ({"precision": "bf16"}, "saved by a job with another model, data or training settings"),
    ):
        other = plan_with_record(folder, adapter=lora(), **SECTIONS, **changes)
        with pytest.raises(ShardplanError, match=problem):
            export_checkpoint(other, folder, folder / "refused")


@pytest.fixture
def released(tmp_path):
    """A half-done run of format 1, without its data."""
    folder = Path(shutil.copytree(ROOT / "tests/released/format-1", tmp_path / "run"))
    (folder / "rows.jsonl").unlink()
    return folder


def test_the_command_exports_the_latest_checkpoint_of_a_released_run(released):
    result = shardplan("export", "plan.json", "-o", "exported", cwd=released)
    assert (result.returncode, result.stderr) == (0, "saved step 1 to exported\n")
    assert any(load_file(file) for file in released.glob("exported/*.safetensors"))
    assert not (released / "out" / "exported_step").exists()


def test_what_cannot_be_exported_is_refused_with_the_cause(released):
    plan = load_plan(released / "plan.json")

    def refusal(folder="exported", step=None):
        with pytest.raises(ShardplanError) as raised:
            export_checkpoint(plan, released, released / folder, step)
        (error,) = raised.value.diagnostics
        return f"{error.message}: {error.hint}"

    assert "no checkpoint of step 5: the kept steps are 1" in refusal(step=5)
    (released / "other").mkdir()
    (released / "other" / "notes.txt").touch()
    assert "which this job reads" in refusal(folder="model")
    assert "holds files that are not an earlier export" in refusal(folder="other")
    index = released / "out/checkpoints/step-1/.metadata"
    index.write_bytes(bytes(index.stat().st_size))
    assert ".metadata is damaged" in refusal()
    index.unlink()
    assert ".metadata is missing: no other step is complete" in refusal()
    assert not (released / "exported").exists()
