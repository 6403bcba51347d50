"""What `check` says about the data."""

import sys

import pyarrow as pa
import pytest
from pyarrow import parquet

from shardplan import check_file, compile_file
from tests.commands import command
from tests.jobs import write_config, write_rows
from tests.ranks import run
from tests.runs import save_tokenizer

ROWS = [{"question": "a", "answer": "b"}]
MAPPED = "columns: {prompt: question, completion: answer}"


def spec_with(folder, data, more=""):
    save_tokenizer(write_config(folder / "model", "llama"))
    text = f"model: {{source: model, init: random}}\ncluster: {{device: cpu}}\ndata: {{{data}}}\noutput: out\n{more}"
    (folder / "job.yaml").write_text(text)
    return folder / "job.yaml"


def found_in(file):
    return [(found.severity, found.code, found.path) for found in check_file(file).diagnostics]


def test_absent_data_is_a_warning_that_leaves_the_plan_alone_and_stops_a_run(tmp_path):
    spec, plan = spec_with(tmp_path, "path: train.jsonl"), tmp_path / "plans" / "plan.json"
    assert compile_file(spec, plan).ok
    assert found_in(spec) == found_in(plan) == [("warning", "data-not-found", "data.path")]
    assert "train.jsonl does not exist" in command("run", plan)[1]
    without_data = plan.read_bytes()
    write_rows(tmp_path / "train.jsonl", [{"text": "a"}])
    assert compile_file(spec, plan).diagnostics == () and plan.read_bytes() == without_data
    write_rows(tmp_path / "train.jsonl", ROWS)
    assert found_in(plan) == [("error", "bad-data", "data.path")]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_a_missing_column_is_an_error_that_lists_those_there_are(tmp_path, name):
    write_rows(tmp_path / "a.jsonl", ROWS)
    (tmp_path / "a.csv").write_text("Question,Answer\na,b\n")
    parquet.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    (found,) = check_file(spec_with(tmp_path, f"path: {name}")).diagnostics
    assert (found.severity, found.line) == ("error", 3) and "question, answer" in found.message
    misspelt = spec_with(tmp_path, f"path: {name}, {MAPPED.replace('answer', 'answr')}")
    assert found_in(misspelt) == [("error", "bad-data", "data.columns.completion")]
    assert found_in(spec_with(tmp_path, f"path: {name}, {MAPPED}")) == []


@pytest.mark.parametrize(
    ("data", "more", "expected"),
    [
        ("path: empty.jsonl", "", [("error", "bad-data", "data.path")]),
        ("path: a.jsonl, eval: {path: empty.jsonl}", "", [("error", "bad-data", "data.eval.path")]),
        ("path: a.jsonl, eval: {path: absent.jsonl}", "", [("warning", "data-not-found", "data.eval.path")]),
        ("path: a.jsonl, eval: {split: test}", "", [("error", "bad-data", "data.eval.split")]),
        ("path: a.jsonl", "train: {eval_every: 5}", [("error", "missing-key", "train.eval_every")]),
        ("path: empty.jsonl", "trian: {}", [("error", "bad-data", "data.path"), ("error", "unknown-key", "trian")]),
        ("shuffle: false", "", [("error", "missing-key", "data.path")]),
        ("path: a.jsonl, sources: [{path: a.jsonl}]", "", [("error", "invalid-value", "data")]),
        ("sources: [{path: a.jsonl}], limit: 3", "", [("error", "invalid-value", "data")]),
        ("sources: [{path: a.jsonl}, {path: b}], eval: {split: test}", "", [("error", "invalid-value", "data")]),
        ("sources: []", "", [("error", "invalid-value", "data")]),
        ("sources: [{path: a.jsonl, weight: 0}]", "", [("error", "invalid-value", "data.sources.0.weight")]),
        ("sources: [{weight: 2}]", "", [("error", "missing-key", "data.sources.0.path")]),
        ("sources: [{path: a.jsonl}, {path: empty.jsonl}]", "", [("error", "bad-data", "data.sources.1.path")]),
        ("sources: [{path: a.jsonl}, {path: b}]", "", [("warning", "data-not-found", "data.sources.1.path")]),
        ("path: a.jsonl", "train: {batch_size: 32, batch_tokens: 4096}", [("error", "invalid-value", "train")]),
        ("path: a.jsonl", "train: {checkpoint_every: epochs}", [("error", "invalid-value", "train.checkpoint_every")]),
        ("path: 'hf://datasets/owner/name', eval: {split: test}", "", []),
    ],
)
def test_each_problem_has_its_place(tmp_path, data, more, expected):
    write_rows(tmp_path / "a.jsonl", [{"text": "a"}])
    write_rows(tmp_path / "empty.jsonl", [])
    assert found_in(spec_with(tmp_path, data, more)) == expected


def test_only_the_first_rows_are_read_and_nothing_heavy_is_imported(tmp_path):
    write_rows(tmp_path / "a.jsonl", [*ROWS * 100, "not a row"])
    parquet.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    spec = spec_with(tmp_path, f"path: a.jsonl, eval: {{path: a.parquet}}, {MAPPED}")
    assert found_in(spec) == []
    heavy = "{'torch', 'transformers', 'datasets', 'pandas'} & set(sys.modules)"
    script = f"import sys, shardplan; print(shardplan.check_file(sys.argv[1]).ok, {heavy})"
    assert run([sys.executable, "-c", script, spec], timeout=60).stdout == "True set()\n"
