"""What the identities of a stored plan depend on, and what they do not."""

import json
import shutil
import sys
from importlib.metadata import version

import pytest

from shardplan import check_file, compile_file, inspect_model
from shardplan.schemas.spec import Model
from tests.jobs import write_config
from tests.ranks import ROOT, run

SPEC = "model: {source: model}\ncluster: {device: cpu, devices_per_node: 2}\nadapter: {rank: 4}\n"
RELEASED = ROOT / "tests/released/format-1-jobs"

IDENTITIES = """
import sys
import shardplan
print(shardplan.__file__, file=sys.stderr)
for file in sys.argv[1:]:
    report = shardplan.check_file(file)
    assert report.ok, report.diagnostics
    print(report.plan and report.plan.job_id, report.compiled.fingerprint)
"""


@pytest.fixture
def job(tmp_path):
    write_config(tmp_path / "model", "llama")
    (tmp_path / "job.yaml").write_text(SPEC)
    compile_file(tmp_path / "job.yaml", tmp_path / "plan.json").unwrap()
    return tmp_path


def edit_plan(job, change):
    content = json.loads((job / "plan.json").read_text())
    change(content)
    (job / "plan.json").write_text(json.dumps(content))


def errors_in(report):
    return [found.code for found in report.diagnostics if found.severity == "error"]


def staleness(job):
    return errors_in(compile_file(job / "job.yaml", job / "plan.json", only_check=True))


def later_release(folder):
    """A copy of the source in which every record has gained an optional key."""
    shutil.copytree(ROOT / "shardplan", folder / "shardplan", ignore=shutil.ignore_patterns("__pycache__"))
    base = folder / "shardplan/schemas/base.py"
    method = "    def fields_except("
    base.write_text(base.read_text().replace(method, f"    added_later: bool = False\n\n{method}"))
    return folder


def identities(source, *files):
    result = run([sys.executable, "-c", IDENTITIES, *files], timeout=120, cwd=source, PYTHONPATH=str(source))
    assert result.returncode == 0 and result.stderr.startswith(str(source)), result.stderr
    return result.stdout.splitlines()


def test_a_new_optional_key_changes_no_identity_until_it_is_set(job):
    files = [job / "job.yaml", job / "plan.json", *sorted(RELEASED.glob("*.plan.json")), RELEASED / "lock-llama.yaml"]
    with_key = job / "with_key.yaml"
    with_key.write_text(SPEC + "train: {optimizer: {added_later: true}}\n")
    *later, once_set = identities(later_release(job / "later"), *files, with_key)
    assert later == identities(ROOT, *files)
    assert set(once_set.split()).isdisjoint(later[0].split())


@pytest.mark.parametrize(
    "change",
    [
        lambda plan: plan["diagnostics"][0].update(hint="worded in another way"),
        lambda plan: plan["decisions"][0].update(reason="worded in another way"),
        lambda plan: plan["speed"].update(step_seconds=123.0),
        lambda plan: plan["memory"].update(peak_bytes=123),
        lambda plan: plan["written_by"].update(torch="2.11.0"),
    ],
)
def test_a_plan_that_would_run_the_same_is_not_stale(job, change):
    edit_plan(job, change)
    assert errors_in(check_file(job / "plan.json")) == staleness(job) == []


@pytest.mark.parametrize(
    "change",
    [
        lambda plan: plan["parameter_groups"][0].update(weight_decay=0.5),
        lambda plan: plan["forward"].update(fused_lora=[]),
        lambda plan: plan["training"].update(keep_checkpoints=9),
        lambda plan: plan["layout"]["parameters"][0].update(origin={"kind": "constant", "value": 0}),
    ],
)
def test_an_edit_to_what_runs_is_found(job, change):
    edit_plan(job, change)
    assert errors_in(check_file(job / "plan.json")) == ["plan-edited"]
    assert staleness(job) == ["plan-stale"]


def test_another_layout_of_the_same_job_is_stale(job):
    (job / "job.yaml").write_text(SPEC + "parallel: {tensor: 2}\n")
    assert check_file(job / "job.yaml").plan.job_id == check_file(job / "plan.json").plan.job_id
    assert staleness(job) == ["plan-stale"]


def test_an_edited_plan_of_format_1_is_refused(tmp_path):
    shutil.copy(RELEASED / "lock-llama.plan.json", tmp_path / "plan.json")
    edit_plan(tmp_path, lambda plan: plan["training"].update(seed=1))
    assert errors_in(check_file(tmp_path / "plan.json")) == ["plan-edited"]


@pytest.mark.parametrize("stated", [3, 0, "1", None])
def test_a_later_or_unreadable_format_is_refused(job, stated):
    edit_plan(job, lambda plan: plan.update(format_version=stated))
    assert errors_in(check_file(job / "plan.json")) == ["format-version"]


def test_new_files_say_which_versions_wrote_them(job):
    inspect_model(Model(source=str(job / "model")), job / "lock.json")
    expected = {package: version(package) for package in ("shardplan", "torch", "transformers")}
    for file in ("plan.json", "lock.json"):
        assert json.loads((job / file).read_text())["written_by"] == expected
