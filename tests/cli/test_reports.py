import json
import re
from html.parser import HTMLParser

import pytest
from typer.testing import CliRunner

from shardplan import load_plan
from shardplan.cli.app import app
from shardplan.compiler.wording import gib
from shardplan.files.formats import write_record
from shardplan.schemas.diagnostic import ShardplanError
from tests.compiler.graphs import decoder
from tests.jobs import id_rows, shardplan, write_config, write_rows
from tests.serving.configs import LLAMA_70B

SPEC = "model: {source: model.lock.json}\ncluster: {nodes: 2, devices_per_node: 4, device: h100-80gb}\n"
HOSTILE = "<script>alert(1)</script>\x1b[31m"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_record(tmp_path / "model.lock.json", decoder(layers=4, hidden=1024, width=4096, vocab=256, experts=8))
    (tmp_path / "job.yaml").write_text(SPEC)
    (tmp_path / "warns.yaml").write_text(SPEC + "data: {path: rows.jsonl, max_length: 5000}\noutput: out\n")
    write_rows(tmp_path / "rows.jsonl", id_rows(2))
    (tmp_path / "bad, 100%.yaml").write_text(SPEC + "parallel: {shard: 3}\n")
    return tmp_path


def invoke(*arguments):
    result = CliRunner().invoke(app, arguments)
    assert result.exception is None or isinstance(result.exception, SystemExit | ShardplanError), result.exception
    return result


def test_strict_fails_on_a_warning(folder):
    assert invoke("check", "job.yaml", "warns.yaml").exit_code == 0
    assert invoke("check", "job.yaml", "--strict").exit_code == 0
    result = invoke("check", "job.yaml", "warns.yaml", "--strict", "--format", "json")
    assert (result.exit_code, json.loads(result.stdout)["ok"]) == (1, False)


def test_github_annotations_are_escaped(folder):
    result = invoke("check", "bad, 100%.yaml", "warns.yaml", "--format", "github")
    error, warning, *_, verdict = result.stdout.splitlines()
    assert result.exit_code == 1
    assert error.startswith("::error file=bad%2C 100%25.yaml,line=3,col=11,title=mesh-size::")
    assert "%0Ahint: remove `parallel`" in error
    assert warning.startswith("::warning file=warns.yaml,line=3,")
    assert verdict.startswith("warns.yaml: ok")


def test_sarif_names_each_rule_and_place(folder):
    (run,) = json.loads(invoke("check", str(folder / "bad, 100%.yaml"), "--format", "sarif").stdout)["runs"]
    (result,) = run["results"]
    assert [rule["id"] for rule in run["tool"]["driver"]["rules"]] == [result["ruleId"]] == ["mesh-size"]
    assert result["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "bad%2C%20100%25.yaml"},
        "region": {"startLine": 3, "startColumn": 11},
    }


def test_compile_check_finds_a_stale_plan_and_writes_nothing(folder):
    command = ("compile", "job.yaml", "-o", "plans/plan.json")
    assert invoke(*command, "--check").exit_code == 1
    assert not (folder / "plans").exists()
    assert invoke(*command).exit_code == invoke(*command, "--check").exit_code == 0
    assert invoke("diff", "plans/plan.json", "job.yaml").stdout == "The plans are the same.\n"
    committed = (folder / "plans/plan.json").read_bytes()
    (folder / "job.yaml").write_text(SPEC + "train: {seed: 1}\n")
    result = invoke(*command, "--check")
    assert (result.exit_code, "error[plan-stale]" in result.stderr) == (1, True)
    assert (folder / "plans/plan.json").read_bytes() == committed


def test_diff_says_what_changed_and_whether_the_maths_did(folder):
    (folder / "a.yaml").write_text(SPEC + "parallel: {shard: 8}\n")
    (folder / "b.yaml").write_text(SPEC + "parallel: {shard: 8, expert: 4}\n")
    (folder / "c.yaml").write_text(SPEC + "parallel: {shard: 8}\nadapter: {scheme: lora, targets: [q_proj]}\n")
    layout, maths = invoke("diff", "a.yaml", "b.yaml"), invoke("diff", "a.yaml", "c.yaml", "--exit-code")
    assert re.search(r"size: expert +- +-> +4", layout.stdout)
    assert "all_to_all over expert" in layout.stdout
    assert (layout.exit_code, "The maths is the same" in layout.stdout) == (0, True)
    assert re.search(r"q_proj.weight +- +-> +4 of 4", maths.stdout)
    assert (maths.exit_code, "The maths differs" in maths.stdout) == (1, True)


def test_a_serving_plan_is_explained_and_compared(folder):
    write_config(folder / "served", LLAMA_70B)
    spec = "model: {source: served}\ncluster: {devices_per_node: 8, device: h100-80gb}\nserving: {decode: TP=%d}\n"
    (folder / "a.yaml").write_text(spec % 4)
    (folder / "b.yaml").write_text(spec % 8)
    assert re.search(r"decode +TP=4", invoke("explain", "a.yaml").stdout)
    assert re.search(r"decode: mapping +TP=4 +-> +TP=8", invoke("diff", "a.yaml", "b.yaml").stdout)
    assert "Peak memory per device" in invoke("diff", "a.yaml", "job.yaml").stdout
    assert invoke("explain", "a.yaml", "--html", "a.html").exit_code == 0


def test_names_from_a_spec_stay_text(folder):
    (folder / "job.yaml").write_text(SPEC + f"output: {json.dumps(HOSTILE)}\n")
    assert "\x1b" not in invoke("explain", "job.yaml").stdout
    assert invoke("explain", "job.yaml", "--html", "page.html").exit_code == 0
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), texts.append
    parser.feed((folder / "page.html").read_text())
    assert HOSTILE in texts
    assert not [tag for tag, attributes in tags if tag == "script" or {"src", "href"} & dict(attributes).keys()]
    assert invoke("explain", "job.yaml", "--html", "job.yaml").exit_code == 2


def test_explain_knows_codes(folder):
    assert invoke("explain", "kv-heads").stdout.startswith("error[kv-heads]: The key/value heads")
    assert "did you mean does-not-fit?" in str(invoke("explain", "doesnt-fit").exception)


def test_search_ranks_and_reports_errors_in_place(folder):
    layouts = json.loads(invoke("search", "bad, 100%.yaml", "--top", "3", "--format", "json").stdout)["layouts"]
    assert len({json.dumps(each["parallel"]) for each in layouts}) == 3
    assert "The fewest devices that will do: 1," in invoke("search", "job.yaml", "--fewest").stdout
    (folder / "job.yaml").write_text(SPEC.replace("device: h100-80gb", "device: h100-80gb, memory_gib: 2"))
    result = invoke("search", "job.yaml")
    assert (result.exit_code, "job.yaml:2:10: error[does-not-fit]" in result.stderr) == (1, True)


def test_deep_runs_many_ranks_and_agrees_with_the_estimate(tmp_path):
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 1024, "head_dim": 128, "vocab_size": 50000}
    write_config(tmp_path / "moe", "qwen3_moe", **sizes, max_position_embeddings=4096)
    job = "model: {source: moe, init: random}\ncluster: {nodes: 8, devices_per_node: 8, device: h100-80gb}\n"
    (tmp_path / "a.yaml").write_text(job + "parallel: {shard: 32, tensor: 2, expert: 8}\n")
    (tmp_path / "b.yaml").write_text(job + "adapter: {scheme: ptuning}\n")
    result = shardplan("check", "--deep", "a.yaml", "b.yaml", "--format", "json", cwd=tmp_path)
    notes = [each for each in json.loads(result.stdout)["diagnostics"] if each["code"].startswith("deep")]
    assert [(each["code"], each["file"]) for each in notes] == [("deep-peak", "a.yaml"), ("deep-peak", "b.yaml")]
    assert all(abs(float(re.search(r"\((.*)%\)", each["message"])[1])) < 5 for each in notes), notes
    assert "balanced routing" in notes[0]["hint"]


def test_a_failure_in_the_deep_run_is_a_diagnostic(tmp_path, monkeypatch):
    from shardplan import check_file
    from shardplan.verification import peak_memory as deep

    write_config(tmp_path / "model", "llama")
    (tmp_path / "job.yaml").write_text("model: {source: model, init: random}\ncluster: {device: cpu}\n")
    monkeypatch.setattr(deep, "accumulate_gradients", lambda sharded, *_: sharded.module.lm_head(deep.torch.empty(3)))
    report = check_file(tmp_path / "job.yaml", deep=True)
    assert [(found.code, found.line) for found in report.diagnostics] == [("deep-failed", 1)]
    assert not report.ok
    assert not deep.torch.distributed.is_initialized()


def test_a_model_that_needs_values_is_guessed_and_not_failed(tmp_path):
    from shardplan import check_file

    sizes = {"hidden_size": 32, "intermediate_size": 48, "kv_channels": 8, "num_key_value_heads": 2}
    write_config(tmp_path / "model", {"model_type": "jetmoe", "vocab_size": 256, "num_hidden_layers": 2, **sizes})
    (tmp_path / "job.yaml").write_text("model: {source: model, init: random}\ncluster: {device: cpu}\n")
    report = check_file(tmp_path / "job.yaml", deep=True)
    assert report.ok
    assert not report.plan.memory.traced
    assert "deep-unsupported" in [found.code for found in report.diagnostics]


def test_every_command_leads_with_the_same_memory_figure(folder):
    def first_figure(text):
        return re.search(r"[\d.]+ GiB", text)[0]

    (folder / "other.yaml").write_text(SPEC + "adapter: {scheme: lora}\n")
    needed = gib(load_plan("job.yaml").memory.needed_bytes)
    invoke("explain", "job.yaml", "--html", "page.html")
    explained = invoke("explain", "job.yaml").stdout
    outputs = [
        invoke("check", "job.yaml").output,
        invoke("compile", "job.yaml", "-o", "plan.json").output,
        invoke("search", "job.yaml").stdout.partition("\n")[2],  # the first line gives the device's size
        explained,
        explained.partition("Peak memory per device")[2],
        (folder / "page.html").read_text(),
        invoke("diff", "job.yaml", "other.yaml").stdout,
    ]
    assert list(map(first_figure, outputs)) == [needed] * len(outputs)


def test_search_says_why_a_guess_does_not_fit(folder):
    (folder / "job.yaml").write_text(SPEC.replace("device: h100-80gb", "device: h100-80gb, memory_gib: 2.9"))
    assert "may-not-fit" in invoke("check", "job.yaml").output
    assert "error[does-not-fit]: with guessed activations" in invoke("search", "job.yaml").stderr
