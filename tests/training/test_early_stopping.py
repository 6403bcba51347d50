"""`train.patience`, in one process."""

import math
from unittest import mock

import pytest

from shardplan import compile_plan
from shardplan.training import loop, step_loop
from shardplan.training.trackers import reporting
from tests.compiler.graphs import decoder, job
from tests.jobs import id_rows, write_rows
from tests.runs import assert_same_run, column, write_project
from tests.training.test_loop import run, saved

pytestmark = pytest.mark.usefixtures("one_process")

PATIENT = {"data": {"eval": {"path": "valid.jsonl"}}, "eval_every": 1, "patience": 2, "steps": 9}


@pytest.fixture
def project(tmp_path):
    write_rows(tmp_path / "valid.jsonl", id_rows(2))
    return write_project(tmp_path)


def run_with(project, losses, **settings):
    """The run must evaluate once for each of the losses."""
    with mock.patch.object(step_loop, "evaluate", side_effect=[{"eval_loss": each} for each in losses]) as evaluate:
        out = run(project, **PATIENT | settings)
    assert evaluate.call_count == len(losses)
    return out


def test_a_run_ends_well_and_stays_ended_until_it_gets_more_patience(project, capsys):
    with (
        mock.patch.object(reporting, "start_trackers", return_value=["one"]),
        mock.patch.object(reporting, "Feed") as feed,
    ):
        out = run_with(project, [5, 6, 4, math.nan, 4], keep_best=True, keep_checkpoints=1)
    feed.return_value.finish.assert_called_once_with("finished")
    assert "stopped early at step 5: eval_loss has not gone below 4.0000 in 2 evaluations" in capsys.readouterr().err
    assert saved(out) == ["step-3", "step-5"]
    assert_same_run(out, run(project, output="plain", steps=5))

    with mock.patch.object(loop, "apply_plan", None):
        run_with(project, [], steps=20)
    assert "has already stopped early at step 5" in capsys.readouterr().err
    assert column(run_with(project, [4.5], patience=3), "step") == [1, 2, 3, 4, 5, 6]


def test_the_count_survives_a_resume_and_a_run_that_died_before_its_export_only_exports(project):
    run_with(project, [3, 4, 1], steps=5, eval_every=2)  # the last is the extra one at the end
    with mock.patch.object(loop, "export_model", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        run_with(project, [3.5], eval_every=2)
    out = run_with(project, [], eval_every=2)
    assert_same_run(out, run(project, output="plain", steps=6))
    assert (out / "exported_step").read_text() == "6\n"


def test_the_count_starts_again_on_other_evaluation_data(project):
    run_with(project, [1, 2], patience=1)
    write_rows(project / "valid.jsonl", id_rows(3))
    assert column(run_with(project, [5, 4, 4], patience=1), "step") == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("data", "hints"),
    [
        ({"path": "a", "eval": {"rows": 1}}, ["add train.eval_every"]),
        ({"path": "a"}, ["add data.eval", "add train.eval_every"]),
        (None, ["add data.eval", "add train.eval_every"]),
    ],
)
def test_patience_needs_evaluations(data, hints):
    found = compile_plan(job(data=data, train={"patience": 2}), decoder()).failure()
    assert [(each.path, each.hint.partition(",")[0]) for each in found] == [("train.patience", each) for each in hints]
