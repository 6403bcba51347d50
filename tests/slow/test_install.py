"""The demo, from an installed copy and another folder. It installs the last commit, not the working tree."""

import json
import shutil
import sys

import pytest

from tests.ranks import ROOT, run

pytestmark = pytest.mark.slow


def must_run(*command, cwd, **variables):
    result = run(command, timeout=900, cwd=cwd, **{"PYTHONPATH": ""} | variables)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_the_demo_runs_from_an_install(tmp_path, route):
    must_run("git", "clone", "--quiet", ROOT, "clone", cwd=tmp_path)
    package = f"git+{(tmp_path / 'clone').as_uri()}"
    if route == "wheel":
        must_run(sys.executable, "-m", "build", "--outdir", "dist", "clone", cwd=tmp_path)
        (package,) = (tmp_path / "dist").glob("*.whl")
    site = tmp_path / "site"
    must_run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, package, cwd=tmp_path)
    assert {each.name.partition("-")[0] for each in site.iterdir()} == {"shardplan", "bin"}
    folder = shutil.copytree(tmp_path / "clone" / "examples", tmp_path / "elsewhere")
    shutil.rmtree(tmp_path / "clone")

    def python(*arguments):
        return must_run(sys.executable, *arguments, cwd=folder, PYTHONPATH=str(site))

    assert python("-c", "import shardplan.compiler as it; print(it.__file__)").startswith(str(site))
    for arguments in (["compile", "lora.yaml", "-o", "plan.json"], ["check", "plan.json"], ["run", "plan.json"]):
        python(site / "bin" / "shardplan", *arguments)
    losses = [json.loads(line)["loss"] for line in (folder / "runs/lora/metrics.jsonl").read_text().splitlines()]
    assert losses[-1] < losses[0] / 2
    answer = python("try_adapter.py", "runs/lora/model").splitlines()[-1]
    assert json.loads(answer) == {"title": "chess match", "day": "fri", "time": "18:30", "place": "school"}
