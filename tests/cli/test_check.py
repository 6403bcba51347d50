import json
import shutil
import sys

import jsonschema
import pytest
from ruamel.yaml import YAML

from tests.jobs import id_rows, shardplan, write_config, write_rows
from tests.ranks import ROOT, run, torchrun

SPEC = """\
model: {source: ../locks/model.json, init: random}
cluster: {devices_per_node: 2, device: cpu}
parallel: {shard: 2}
adapter: {scheme: lora, rank: 2}
data: {path: train.jsonl}
train: {steps: 1, optimizer: {lr: 1e-4}, clip: {norm_type: .inf}}
output: runs/demo
"""


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("locked")
    write_config(folder / "model", "tied_llama")
    assert shardplan("inspect", "model", "-o", "locks/model.json", cwd=folder).returncode == 0
    (folder / "jobs").mkdir()
    (folder / "jobs" / "job.yaml").write_text(SPEC)
    write_rows(folder / "jobs" / "train.jsonl", id_rows())
    return folder


@pytest.fixture
def project(locked, tmp_path):
    folder = shutil.copytree(locked, tmp_path / "project")
    assert shardplan("compile", "jobs/job.yaml", "-o", "plans/a/plan.json", cwd=folder).returncode == 0
    return folder


def test_three_mistakes_get_three_diagnostics(project):
    broken = SPEC.replace("shard: 2", "shard: 4").replace("rank: 2", "targets: [qproj]").replace("steps", "stpes")
    (project / "jobs" / "job.yaml").write_text(broken)
    result = shardplan("check", "jobs/job.yaml", "--format", "json", cwd=project)
    report = json.loads(result.stdout)
    assert (result.returncode, report["ok"]) == (1, False)
    assert [(each["code"], each["path"], each["line"], each["column"]) for each in report["diagnostics"]] == [
        ("mesh-size", "parallel", 3, 11),
        ("target-unmatched", "adapter.targets.0", 4, 35),
        ("unknown-key", "train.stpes", 6, 9),
    ]
    assert all(
        fix in each["hint"] for fix, each in zip(("shard: 2", "q_proj", "steps"), report["diagnostics"], strict=True)
    )
    text = shardplan("compile", "jobs/job.yaml", "-o", "new.json", cwd=project)
    assert text.returncode == 1
    assert "jobs/job.yaml:4:35: error[target-unmatched]" in text.stderr
    assert not (project / "new.json").exists()


def test_a_plan_has_the_same_bytes_anywhere_and_paths_relative_to_itself(project, tmp_path):
    elsewhere = shutil.copytree(project, tmp_path / "deeper" / "copy")
    as_json = json.dumps(YAML(typ="safe").load(SPEC), indent="\t").replace("Infinity", '"inf"')
    (elsewhere / "jobs" / "job.json").write_text(as_json)
    assert shardplan("compile", "job.json", "-o", "../plans/a/plan.json", cwd=elsewhere / "jobs").returncode == 0
    here, there = ((folder / "plans/a/plan.json").read_bytes() for folder in (project, elsewhere))
    assert here == there
    plan = json.loads(here)
    paths = (plan["model"]["source"]["path"], plan["data"]["path"], plan["output"])
    assert paths == ("../../model", "../../jobs/train.jsonl", "../../jobs/runs/demo")


@pytest.mark.parametrize("source", ["../locks/model.json", "../model", "../model/config.json"])
def test_a_locked_or_cached_graph_needs_no_torch(project, source):
    (project / "jobs" / "job.yaml").write_text(SPEC.replace("../locks/model.json", source))
    for arguments in (["compile", "jobs/job.yaml", "-o", "plan.json"], ["check", "jobs/job.yaml", "plan.json"]):
        result = run([sys.executable, "-X", "importtime", "-m", "shardplan", *arguments], timeout=60, cwd=project)
        imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
        assert result.returncode == 0
        assert "pydantic" in imported
        assert not imported & {"torch", "transformers", "numpy"}


@pytest.mark.parametrize("command", ["check", "run"])
def test_an_edited_plan_is_refused(project, command):
    plan = project / "plans/a/plan.json"
    plan.write_text(plan.read_text().replace('"seed": 0', '"seed": 1'))
    result = shardplan(command, plan)
    assert result.returncode == 1
    assert "error[plan-edited]" in result.stderr


def test_a_wrong_world_size_is_refused_before_anything_loads(project):
    result = torchrun(1, "-m", "shardplan", "run", project / "plans/a/plan.json", timeout=120)
    assert result.returncode != 0
    assert "error[world-size]" in result.stderr
    assert not (project / "jobs" / "runs").exists()


def test_strict_passes_without_the_data_and_diff_shows_its_columns(project):
    (project / "jobs" / "train.jsonl").unlink()
    assert shardplan("check", "--strict", "jobs/job.yaml", cwd=project).returncode == 0
    (project / "jobs" / "job.yaml").write_text(SPEC.replace("train.jsonl", "train.jsonl, columns: {text: body}"))
    assert "body" in shardplan("diff", "plans/a/plan.json", "jobs/job.yaml", cwd=project).stdout


def test_exit_codes(project):
    assert shardplan("check").returncode == 2
    assert shardplan("compile", "jobs/job.yaml", "-o", "jobs/job.yaml", cwd=project).returncode == 2
    assert (project / "jobs" / "job.yaml").read_text() == SPEC
    missing = shardplan("check", "plans/a/plan.json", "absent.yaml", cwd=project)
    assert (missing.returncode, "Traceback" in missing.stderr) == (1, False)


def test_the_json_schemas_accept_real_files_and_refuse_a_typo(project):
    spec_schema, plan_schema, lock_schema = (
        json.loads(shardplan("schema", each).stdout) for each in ("spec", "plan", "lock")
    )
    jsonschema.validate(json.loads((project / "plans/a/plan.json").read_text()), plan_schema)
    jsonschema.validate(json.loads((project / "locks/model.json").read_text()), lock_schema)
    spec = YAML(typ="safe").load(ROOT / "examples" / "lora.yaml") | {
        "sharding": {"units": {"lm_head": "keep_full_weight"}}
    }
    jsonschema.validate(spec, spec_schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(spec | {"trian": {}}, spec_schema)


def test_verify_scales_a_layout_down_and_reports_each_gradient(tmp_path):
    write_config(tmp_path / "model", "qwen3_moe")
    spec = (
        "model: {source: model}\ncluster: {devices_per_node: 8, device: h100-80gb}\nparallel: {shard: 8, expert: 8}\n"
    )
    (tmp_path / "job.yaml").write_text(spec)
    result = shardplan("verify", "job.yaml", "--ranks", "2", "--format", "json", cwd=tmp_path)
    report = json.loads(result.stdout)
    assert (result.returncode, report["ok"]) == (0, True)
    assert report["parallel"] == {"replicate": 1, "shard": 2, "tensor": 1, "expert": 2}
    assert "model.layers.1.mlp.experts.down_proj" in [each["name"] for each in report["results"]]
