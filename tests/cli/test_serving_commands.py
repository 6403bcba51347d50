import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from shardplan.cli import main
from tests.serving import configs
from tests.serving.documents import document, pods_of


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text(json.dumps(configs.QWEN3_30B | configs.FP8))
    (tmp_path / "base.yaml").write_text(document("sglang", disaggregated=True))
    monkeypatch.chdir(tmp_path)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["shardplan", *shlex.split(line)])
        with pytest.raises(SystemExit) as exited:
            main()
        return exited.value.code, *capsys.readouterr()

    return run


def test_mappings_as_json(run):
    code, out, _ = run("mappings model --gpus 4 --format json")
    found = json.loads(out)["mappings"]
    assert code == 0
    assert [(each["label"], each["valid"]) for each in found] == [("TP=4", False), ("TEP=4", True), ("DEP=4", True)]
    assert found[0]["diagnostics"][0]["code"] == "quantization-block"


def test_mappings_for_a_load(run):
    _, out, _ = run("mappings model --gpus 1-2,4 --device h100 --context 32768 --concurrency 32")
    assert "error[cache-does-not-fit]" in out
    assert out.splitlines()[-2:] == [
        "Fewest GPUs that hold 32 x 32768 tokens: 2, as TP=2, TEP=2 or DEP=2",
        "Rates are upper bounds from the GPU's roofline, for 32 x 32768 tokens.",
    ]


def test_deploy_edits_both_phases_in_place(run):
    assert run("deploy model --mapping TEP=4 --base base.yaml --phase prefill -o base.yaml")[0] == 0
    assert run("deploy model --mapping DEP=16 --base base.yaml --phase decode --gpus-per-node 4 -o base.yaml")[0] == 0
    text = Path("base.yaml").read_text()
    assert (pods_of(text, "prefill"), pods_of(text, "decode")) == ((1, 4), (4, 4))


def test_an_invalid_mapping_writes_nothing(run):
    code, out, err = run("deploy model --mapping TP=4 --base base.yaml --engine-version 0.5.21 -o out.yaml")
    assert (code, out) == (1, "")
    assert "TEP=4 or DEP=4 would work" in err
    assert not Path("out.yaml").exists()


@pytest.mark.parametrize(
    ("engine", "line"),
    [
        ("vllm", "vllm serve model --tensor-parallel-size 1 --data-parallel-size 4 --enable-expert-parallel"),
        (
            "sglang",
            "python3 -m sglang.launch_server --model-path model --tp-size 4 --ep-size 4 --attn-dp-size 4",
        ),
        ("trtllm", "trtllm-serve model --tp_size 4 --ep_size 4 --enable_attention_dp"),
    ],
)
def test_without_a_base_the_engines_command_is_printed(run, engine, line):
    assert run(f"deploy model/config.json --mapping DEP=4 --engine {engine}") == (0, f"{line}\n", "")


@pytest.mark.parametrize(
    "line",
    [
        "mappings model --gpus 0",
        "mappings model --gpus 8-2",
        "mappings model --gpus 1-999999999",
        "mappings model --engine tgi",
        "mappings model --device h1000",
        "mappings model --memory-gib nan",
        "mappings model --context 100",
        "mappings model --engine-args=--x",
        "mappings model --engine-version 0.31",
        "mappings model --engine vllm --engine-version latest",
        "mappings model --mapping PP=2",
        "deploy model --mapping TP=2 --engine vllm --adapter-path /adapters/a",
        "deploy model --mapping 8 --engine vllm",
        "deploy model --mapping TP=2",
        "deploy model --mapping TP=2 --engine vllm -o model/config.json",
    ],
)
def test_wrong_usage(run, line):
    assert run(line)[0] == 2


@pytest.mark.parametrize(
    "sizes",
    [
        "--pp_size 2 --cp_size=2",
        "--pipeline_parallel_size 2 --context_parallel_size 2",
        "--set pipeline_parallel_size=2 --set=context_parallel_size=2 --set cp_config.cp_type=HELIX",
    ],
)
def test_a_trtllm_command_takes_only_the_mappings_gpus(run, sizes):
    code, out, err = run(f"deploy model --mapping TP=2 --engine trtllm --engine-args '{sizes} --set a=1'")
    assert (code, out) == (0, "trtllm-serve model --set a=1 --tp_size 2\n")
    assert "flags-removed" in err


def test_a_commands_settings_file_is_a_warning(run):
    assert "unread-settings" in run("deploy model --mapping TP=2 --engine trtllm --engine-args '--config a.yaml'")[2]


def test_the_workers_memory_arguments_count(run):
    Path("model/config.json").write_text(json.dumps(configs.LLAMA_8B))
    Path("base.yaml").write_text(document("vllm", ["--max-model-len", "131072"]))
    code, out, err = run("deploy model --mapping TP=1 --base base.yaml --device l4-24gb")
    assert (code, out) == (1, "")
    assert "cache-does-not-fit" in err
    assert "TP=2 would work" in err


@pytest.mark.parametrize("command", ["mappings model", "deploy model --mapping TP=2"])
def test_unreadable_engine_arguments_are_an_error(run, command):
    code, out, err = run(f"{command} --engine trtllm --engine-args '--override-engine-args $JSON'")
    assert (code, out) == (1, "")
    assert err.count("cannot-edit") == 1


@pytest.mark.parametrize(
    "line",
    ["mappings model", "deploy model --mapping TP=2 --engine vllm", "deploy model --mapping TP=2 --base base.yaml"],
)
def test_serving_never_imports_torch(run, line):
    command = [sys.executable, "-X", "importtime", "-m", "shardplan", *line.split()]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=60, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "shardplan.serving.shapes" in imported
    assert not {"torch", "transformers"} & imported
