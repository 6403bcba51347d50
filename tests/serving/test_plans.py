import json
import os
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

from shardplan.api import check_file, compile_file, load_plan, read_spec
from shardplan.compiler.identity import sealed
from shardplan.compiler.verifier import verify_plan
from shardplan.files.formats import to_json
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.plan import ServingPlan
from shardplan.schemas.spec import Spec
from tests.jobs import shardplan
from tests.serving import configs
from tests.serving.documents import load

HEAD = "model: {source: config.json}\ncluster: {devices_per_node: 8, device: h100-80gb}\n"


@pytest.fixture
def spec(tmp_path):
    def write(serving, config=configs.QWEN3_30B | configs.FP8, head=HEAD):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": "unknown_to_transformers"} | config))
        (tmp_path / "spec.yaml").write_text(f"{head}serving: {serving}\n")
        return tmp_path / "spec.yaml"

    return write


def found_in(file):
    return [(each.code, each.path) for each in check_file(file).diagnostics]


def test_unreadable_engine_arguments_are_blamed(spec):
    file = spec("{engine: trtllm, engine_args: [--override-engine-args, '{']}")
    assert [path for _, path in found_in(file)] == ["serving.engine_args"]


def test_a_serving_spec_compiles_to_the_same_bytes_and_checks_without_torch(spec, tmp_path):
    file = spec("{engine: sglang, prefill: TEP=4, decode: dep=8, engine_args: --page-size 16}")
    script = (
        "import sys; from shardplan.api import *; "
        "assert compile_file('spec.yaml', sys.argv[1]).ok and check_file(sys.argv[1]).diagnostics == (); "
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    for seed in ("1", "2"):
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "PYTHONHASHSEED": seed}
        subprocess.run([sys.executable, "-c", script, seed], cwd=tmp_path, env=environment, check=True, timeout=60)
    text = (tmp_path / "1").read_text()
    assert text == (tmp_path / "2").read_text()
    assert [json.loads(text)["serving"][phase]["mapping"] for phase in ("prefill", "decode")] == ["TEP=4", "DEP=8"]
    jsonschema.validate(json.loads(text), json.loads(shardplan("schema", "serving-plan").stdout))
    jsonschema.validate(load(file.read_text()), Spec.model_json_schema())
    assert Spec.model_validate(read_spec(file).model_dump()).serving == read_spec(file).serving


def test_auto_takes_the_fewest_gpus_for_each_phase(spec):
    serving = check_file(spec("{context: 32768, concurrency: 32}", configs.LLAMA_70B)).compiled.serving
    assert (serving.prefill.mapping.label, serving.decode.mapping.label) == ("TP=2", "TP=8")


@pytest.mark.parametrize(
    ("serving", "expected"),
    [
        ("{prefill: TP=4, decode: DEP=16}", [("quantization-block", "prefill"), ("cluster-too-small", "decode")]),
        ("{decode: TEP=8, kv_replication: false}", [("kv-heads", "decode")]),
        ("{context: 100000, concurrency: 1000}", [("no-mapping", "decode")]),
        ("{prefill: 8, decode: TP=4}", [("invalid-value", "prefill"), ("quantization-block", "decode")]),
        ("{engine: vlm}", [("invalid-value", "engine")]),
        ("{engin: vllm, decode: TP=4}", [("unknown-key", "engin")]),
        ("{cluster: {device: h1000}}", [("unknown-device", "cluster.device")]),
        ("{cluster: {device: l4}, prefill: TP=1}", [("no-mapping", "decode"), ("weights-do-not-fit", "prefill")]),
    ],
)
def test_mistakes_come_in_one_pass_at_their_place(spec, serving, expected):
    assert found_in(spec(serving)) == [(code, f"serving.{path}") for code, path in expected]


@pytest.mark.parametrize("serving", ["TEP=8", "{concurrency: 4}", "{engine_args: --x}"])
def test_a_wrong_section_brings_no_training_diagnostics(spec, serving):
    assert found_in(spec(serving)) == [("invalid-value", "serving")]


def test_a_plan_is_judged_again(spec, tmp_path):
    plan = tmp_path / "plan.json"
    assert compile_file(spec("{decode: TEP=4}"), plan).ok
    edited = json.loads(plan.read_text().replace("TEP=4", "TP=4"))
    plan.write_text(json.dumps(edited))
    assert found_in(plan) == [("plan-edited", "")]
    del edited["written_by"]
    plan.write_text(to_json(sealed(ServingPlan.model_validate(edited))))
    assert found_in(plan) == [("quantization-block", "serving.decode")]


def test_a_serving_plan_cannot_be_run(spec):
    with pytest.raises(ShardplanError, match="only serves"):
        load_plan(spec("{}"))


def test_a_training_plan_carries_the_section_and_keeps_its_job(spec, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDPLAN_CACHE", str(tmp_path / "cache"))
    config = configs.dense(2, 64, 4, 2, 128, 256, model_type="llama", architectures=["LlamaForCausalLM"])
    head = HEAD + "train: {steps: 1}\n"
    alone, both = load_plan(spec("null", config, head)), load_plan(spec("{decode: TP=2}", config, head))
    assert (alone.serving, both.serving.decode.mapping.label) == (None, "TP=2")
    assert (both.job_id, verify_plan(both)) == (alone.job_id, ())
    wrong = spec("{decode: TP=8}", config, head + "parallel: {shard: 3}\n")
    assert {"mesh-size", "query-heads"} <= {code for code, _ in found_in(wrong)}


def test_auto_takes_the_fastest_of_the_fewest(spec):
    config = configs.DEEPSEEK_V3 | {"num_experts_per_tok": 8}
    head = HEAD.replace("devices_per_node: 8, device: h100-80gb", "devices_per_node: 8, device: h200-141gb")
    roomiest, alone, busy = (
        check_file(spec(load, config, head)).compiled.serving.decode.mapping
        for load in ("{}", "{context: 4096}", "{context: 4096, concurrency: 512}")
    )
    assert (roomiest.label, alone.tensor_size, busy.label) == ("DEP=8", 8, "DEP=8")


def test_a_release_needs_its_engine_and_quotes(spec):
    assert found_in(spec("{engine: vllm, engine_version: 0.30}")) == [("invalid-value", "serving.engine_version")]
    assert found_in(spec("{engine_version: '0.30'}")) == [("invalid-value", "serving")]
    old = spec("{engine: sglang, engine_version: 0.5.21, decode: TP=4}")
    assert found_in(old) == [("quantization-block", "serving.decode")]


def test_auto_avoids_a_mapping_with_a_warning(spec):
    config = configs.QWEN3_235B | configs.FP8
    head = HEAD.replace("h100-80gb", "a100-40gb")
    result = check_file(spec("{engine: vllm, context: 4096}", config, head))
    assert result.compiled.serving.decode.mapping.label == "TEP=8"  # TP=8 is as fast, with smaller blocks
