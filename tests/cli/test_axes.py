"""`explain`, `diff`, `search` and `check --deep` under context and pipeline parallelism."""

import json
import re

import pytest
from typer.testing import CliRunner

from shardplan import check_file, load_plan
from shardplan.cli.app import app
from shardplan.files.formats import write_record
from shardplan.schemas.graph.probe import ContextProbe, PipelineProbe, Probe
from shardplan.verification.peak_memory import largest_batch, ranks_to_trace
from tests.compiler.graphs import decoder
from tests.jobs import id_rows, write_config, write_rows

PROBE = Probe(
    context=ContextProbe(), pipeline=PipelineProbe(stem=("model.embed_tokens",), tail=("model.norm", "lm_head"))
)
SPEC = "model: {source: model.lock.json}\ncluster: {nodes: 2, devices_per_node: 4, device: h100-80gb}\n"
BOTH = SPEC + "parallel: {pipeline: 2, context: 4}\ntrain: {batch_size: 8, micro_batch_tokens: 2048}\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lock = decoder(layers=8, hidden=4096, heads=8, head_dim=128, width=16384, probe=PROBE)
    write_record(tmp_path / "model.lock.json", lock)
    write_rows(tmp_path / "rows.jsonl", id_rows(8))
    (tmp_path / "a.yaml").write_text(BOTH + "sharding: {pipeline_stages: [3, 2, 2, 1]}\n")
    (tmp_path / "b.yaml").write_text(BOTH + "sharding: {pipeline_stages: [5, 3]}\n")
    return tmp_path


def output_of(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return re.sub(" +", " ", result.stdout)


def test_explain_shows_stages_heads_and_traffic(folder):
    text = output_of("explain", "a.yaml")
    output_of("explain", "a.yaml", "--html", "page.html")
    assert "stage 0 0-3 0-2 0 model.embed_tokens\n stage 1 4-7 3-4 0\n stage 2 0-3 5-6 0\n" in text
    assert "stage 3 4-7 7 0 model.norm, lm_head" in text
    for fact in (
        "interleaved, 4 stages on 2 pipeline ranks",
        "up to 512 of a micro-batch",
        "2 query and 1 key/value heads",
        "all_to_all over context",
        "all_gather over shard_context",
        "send over pipeline",
    ):
        assert fact in text
        assert fact in (folder / "page.html").read_text()


def test_diff_shows_moved_blocks_and_the_schedule():
    text = output_of("diff", "a.yaml", "b.yaml")
    assert "stage 0: blocks 0-2 -> 0-4" in text
    assert re.search(r"schedule interleaved.* -> 1f1b", text)
    assert "The maths is the same" in text


def test_search_lists_stages_and_its_pin_gives_the_same_plan(folder):
    # Across so slow a network, only a pipeline does well.
    job = (
        SPEC.replace("device: h100-80gb", "device: h100-80gb, network_gbps: 1")
        + "data: {path: rows.jsonl}\noutput: out\n"
    )
    (folder / "job.yaml").write_text(job)
    text = output_of("search", "job.yaml")
    best = json.loads(output_of("search", "job.yaml", "--format", "json"))["layouts"][0]
    assert sum(best["stages"]) == 8
    assert f" {len(best['stages'])} of " in text.splitlines()[2]
    (folder / "pinned.yaml").write_text(job + text.partition("To pin it:")[2].replace("\n ", "\n"))
    pinned, auto = load_plan("pinned.yaml"), load_plan("job.yaml")
    assert pinned.layout.pipeline == auto.layout.pipeline
    assert pinned.speed == auto.speed


def test_deep_traces_the_ends_and_a_heavier_stage_with_a_full_pipeline(folder):
    job = SPEC + "parallel: {pipeline: 4, shard: 2}\ntrain: {batch_size: 64, micro_batch_tokens: 2048}\n"
    (folder / "job.yaml").write_text(job + "sharding: {pipeline_stages: [1, 1, 4, 2]}\n")
    plan = load_plan("job.yaml")
    assert ranks_to_trace(plan) == [0, 4, 6]
    assert len(largest_batch(plan).lengths) >= 2 * (4 + 1)


def test_deep_finds_the_peak_on_the_last_stage(folder):
    write_config(folder / "model", "llama", vocab_size=8192, num_hidden_layers=2)
    job = "model: {source: model, init: random}\ncluster: {devices_per_node: 8, device: cpu}\nprecision: fp32\n"
    job += "parallel: {pipeline: 2, context: 2, tensor: 2}\ndata: {path: rows.jsonl, max_length: 128}\noutput: out\n"
    (folder / "job.yaml").write_text(job + "train: {batch_size: 3}\n")
    report = check_file(folder / "job.yaml", deep=True)
    (note,) = (each for each in report.diagnostics if each.code.startswith("deep"))
    assert "as rank 4 of 8" in note.message
    assert "rank 0 at" in note.hint
    assert abs(float(re.search(r"\((.*)%\)", note.message)[1])) < 5
