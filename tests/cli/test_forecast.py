"""The forecast of `explain`, and the size of the data that it rests on."""

import gzip
import os
import random
import time

import pyarrow as pa
import pyarrow.parquet
import pytest
from typer.testing import CliRunner

from shardplan.checking import data_size
from shardplan.checking.data_size import epoch_size
from shardplan.checking.sample import local_tables
from shardplan.cli.app import app
from shardplan.files.formats import write_record
from shardplan.training.output import Output
from shardplan.training.preparation import prepare_run
from tests.compiler.graphs import decoder
from tests.jobs import id_rows, write_rows
from tests.runs import run_plan, save_tokenizer, write_project

SPEC = "model: {source: model.lock.json}\ncluster: {nodes: 2, devices_per_node: 4, device: h100-80gb}\n"


def forecast_of(plan, folder):
    return dict(local_tables(plan, folder)[0].rows)


def number(cell):
    return float(cell.split()[0].replace(",", ""))


def tokens_in(rows):
    return sum(len(row["input_ids"]) for row in rows)


def prepare(plan, folder):
    output = Output(folder / "out")
    with output.locked():
        return prepare_run(plan, folder, output)


@pytest.mark.parametrize(
    ("train", "tokens", "words"),
    [("{steps: 100000}", 100_000 * 32 * 2048, "100,000 steps"), ("{epochs: 3}", 10**9, "a billion tokens")],
)
def test_the_text_and_the_page_have_the_rate_the_hours_and_the_gpu_hours(tmp_path, train, tokens, words):
    write_record(tmp_path / "model.lock.json", decoder(layers=4, hidden=1024, width=4096))
    (tmp_path / "job.yaml").write_text(f"{SPEC}train: {train}\ndata: {{path: absent.jsonl, max_length: 2048}}\n")
    text = CliRunner().invoke(app, ["explain", str(tmp_path / "job.yaml")]).stdout
    rows = dict(line.split(maxsplit=1) for line in text.partition("Forecast\n")[2].splitlines())
    assert number(rows["hours"]) == pytest.approx(tokens / number(rows["tokens/s"]) / 3600, rel=0.01)
    assert number(rows["GPU-hours"]) == pytest.approx(8 * number(rows["hours"]), rel=0.01)
    assert words in rows["for"] and "h100-80gb" in rows["assumes"]
    CliRunner().invoke(app, ["explain", str(tmp_path / "job.yaml"), "--html", str(tmp_path / "page.html")])
    assert rows["for"] in (tmp_path / "page.html").read_text()


def test_short_examples_give_a_range_up_to_the_time_of_full_steps(tmp_path):
    write_project(tmp_path, rows=[{"input_ids": [5] * 16}] * 10)
    plan = run_plan(tmp_path, epochs=10**6, batch_size=5, data={"max_length": 64})
    least, most = map(number, forecast_of(plan, tmp_path)["hours"].split(" to "))
    assert most == pytest.approx(2 * 10**6 * plan.speed.step_seconds / 3600, rel=0.01)
    assert least == pytest.approx(most / 4, rel=0.01)


def test_images_are_counted(tmp_path):
    pytest.importorskip("diffusers")
    from tests.adapters.pipelines import write_unet_config

    write_unet_config(tmp_path / "model")
    (tmp_path / "images").mkdir()
    for name in ("a.png", "a.txt", "b.png", "b.txt"):
        (tmp_path / "images" / name).touch()
    plan = run_plan(tmp_path, init="pretrained", adapter={"scheme": "sdlora"}, data={"path": "images"}, epochs=3)
    rows = forecast_of(plan, tmp_path)
    assert rows["for"] == "3 epochs of 2 images, as counted here" and "images/s" in rows
    assert plan.speed.token_flops is None


def test_prepared_data_is_used_until_its_file_changes(tmp_path):
    write_project(tmp_path)
    write_rows(tmp_path / "valid.jsonl", id_rows(3))
    plan = run_plan(tmp_path, epochs=2, data={"eval": {"path": "valid.jsonl"}})
    assert (
        forecast_of(plan, tmp_path)["for"]
        == f"2 epochs of {tokens_in(id_rows())} tokens, estimated from the first rows"
    )
    prepare(plan, tmp_path)
    assert forecast_of(plan, tmp_path)["for"] == f"2 epochs of {tokens_in(id_rows())} tokens, from the prepared data"
    assert "estimated" in epoch_size(run_plan(tmp_path, epochs=2, data={"max_length": 4}), tmp_path).origin
    os.utime(write_rows(tmp_path / "train.jsonl", id_rows(30)), (0, time.time() + 5))
    assert epoch_size(plan, tmp_path)[:2] == pytest.approx((30, tokens_in(id_rows(30))))


def test_weights_limits_and_a_held_out_fraction_count(tmp_path):
    write_project(tmp_path, rows=[{"input_ids": [5] * 10}] * 30)
    write_rows(tmp_path / "short.jsonl", [{"input_ids": [5] * 2}] * 50)
    sources = [{"path": "train.jsonl", "weight": 3}, {"path": "short.jsonl", "limit": 10}]
    plan = run_plan(tmp_path, epochs=1, data={"path": None, "sources": sources, "eval": {"fraction": 0.1}})
    assert epoch_size(plan, tmp_path) == (36, 36 * 8, "estimated from the first rows")
    prepare(plan, tmp_path)
    assert epoch_size(plan, tmp_path) == (36, 36 * 8, "from the prepared data")
    plan = run_plan(tmp_path, epochs=1, data={"path": None, "sources": sources, "eval": {"rows": 7}})
    assert epoch_size(plan, tmp_path)[:2] == (33, 33 * 8)


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.jsonl.gz", "rows.csv", "rows.parquet", "book.txt", "book.txt.gz"])
def test_a_large_file_is_estimated_from_its_start(tmp_path, monkeypatch, name):
    monkeypatch.setattr(data_size, "_COUNTED_BYTES", 2**17)
    monkeypatch.setattr(data_size, "_SAMPLED_CHARACTERS", 2**15)
    save_tokenizer(write_project(tmp_path) / "model")
    draw = random.Random(0)
    texts = ["x" + draw.randbytes(draw.randrange(10, 30)).hex() for _ in range(20_000)]
    lines = [f'{{"text": "{text}"}}' for text in texts] if ".jsonl" in name else ["text", *texts]
    content = "\n".join(lines).encode()
    (tmp_path / name).write_bytes(gzip.compress(content, 1) if name.endswith(".gz") else content)
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(pa.table({"text": texts}), tmp_path / name)
    # A token for each character. Each row also has a start and an end.
    tokens = len(content) if ".txt" in name else sum(len(text) + 2 for text in texts)
    found = epoch_size(run_plan(tmp_path, epochs=1, data={"path": name}), tmp_path)
    assert found.tokens == pytest.approx(tokens, rel=0.1)
