"""From a spec or an adapter's folder to an engine's flags. scripts/test-engines has the engines load such exports."""

import json
import shlex
import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file

from shardplan.api import check_file
from shardplan.compiler.serving.engines import ENGINES
from shardplan.compiler.serving.needs import Needs
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.serving import parse_mapping
from shardplan.serving.command_line import engine_command
from shardplan.serving.exports import load_served
from shardplan.serving.request import DeployRequest
from tests.jobs import CONFIGS, untraced, write_config
from tests.ranks import ROOT
from tests.serving import configs
from tests.serving.documents import document, edit, words_of

MODELS = {
    "llama": configs.named(CONFIGS["llama"], "LlamaForCausalLM"),
    "phi3": configs.named(CONFIGS["llama"] | {"model_type": "phi3"}, "Phi3ForCausalLM"),
    "qwen3_moe": configs.named(CONFIGS["qwen3_moe"], "Qwen3MoeForCausalLM"),
    "bloom": configs.named(CONFIGS["bloom"] | {"intermediate_size": 128}, "BloomForCausalLM"),
}


def checked(folder, model, adapter, serving):
    write_config(folder / "model", MODELS[model])
    spec = {"model": {"source": "model"}, "cluster": {"device": "cpu"}, "adapter": adapter, "serving": serving}
    (folder / "spec.json").write_text(json.dumps(spec))
    with untraced():
        return check_file(folder / "spec.json")


@pytest.mark.parametrize(
    ("model", "adapter", "engine", "code", "words"),
    [
        ("llama", {"dora": True}, "vllm", "adapter-not-served", "DoRA"),
        ("llama", {"weight_tying": True, "position_strategy": "add"}, "vllm", "adapter-not-served", "biases"),
        ("llama", {"rank": 600, "targets": ["o_proj"]}, "vllm", "adapter-not-served", "at most 512"),
        ("llama", {"scheme": "ia3"}, "vllm", "adapter-not-served", "ia3"),
        ("llama", {"rslora": True}, "sglang", "adapter-not-served", "square root"),
        ("qwen3_moe", {"scheme": "lora"}, "sglang", "adapter-not-served", "targets: [attention]"),
        ("bloom", {"scheme": "lora"}, "vllm", "adapter-not-served", "any adapter on BloomForCausalLM"),
        ("phi3", {"scheme": "lora"}, "vllm", "adapter-partly-applied", "qkv_proj"),
    ],
)
def test_check_foresees_what_an_engine_does_not_serve(tmp_path, model, adapter, engine, code, words):
    (found,) = (
        each for each in checked(tmp_path, model, adapter, {"engine": engine}).diagnostics if "adapter-" in each.code
    )
    assert (found.code, found.path) == (code, "adapter")
    assert words in f"{found.message} {found.hint}"


def test_a_merged_adapter_is_a_plain_model(tmp_path):
    result = checked(tmp_path, "llama", {"dora": True, "merge": True}, {"engine": "vllm"})
    assert (result.compiled.serving.adapter, result.compiled.serving.decode.capacity.adapter_bytes) == (None, 0)


def test_a_fused_layer_is_exported_with_the_sum_of_its_ranks(tmp_path):
    serving = checked(tmp_path, "phi3", {"rank": 16}, {"engine": "vllm", "engine_version": "0.31"}).compiled.serving
    assert serving.adapter.rank == 48
    assert serving.decode.capacity.adapter_bytes > 0


def peft_folder(parent, model=configs.LLAMA_8B, layers=("self_attn.q_proj",), **settings):
    folder = parent / "my adapter"
    folder.mkdir()
    base = write_config(parent / "base", model)
    config = {"peft_type": "LORA", "r": 24, "lora_alpha": 48, "base_model_name_or_path": str(base)} | settings
    (folder / "adapter_config.json").write_text(json.dumps(config))
    names = [f"base_model.model.model.layers.0.{layer}.lora_{side}.weight" for layer in layers for side in "AB"]
    save_file(
        {name: np.zeros((1, model["hidden_size"]), np.float32) for name in names}, folder / "adapter_model.safetensors"
    )
    return folder


def command_for(folder, engine, label="TP=1", **more):
    """The words after the model, with the adapter at /a."""
    served = load_served(str(folder))
    needs, adapter = Needs(adapter=served.adapter.settings), replace(served.adapter, path="/a")
    request = DeployRequest("m", served.shape, parse_mapping(label), "decode", needs=needs, adapter=adapter, **more)
    words = shlex.split(engine_command(ENGINES[engine], request)[0])
    return words[words.index("m") + 1 :]


@pytest.mark.parametrize(
    ("engine", "flags"),
    [
        ("vllm", "--tensor-parallel-size 1 --enable-lora --max-lora-rank 32 --lora-modules my-adapter=/a"),
        ("sglang", "--tp-size 1 --enable-lora --max-lora-rank 24 --lora-paths my-adapter=/a"),
        ("trtllm", """--tp_size 1 --set 'lora_config.lora_dir=["/a"]' --set lora_config.max_lora_rank=24"""),
    ],
)
def test_the_flags_of_an_adapter(tmp_path, engine, flags):
    assert command_for(peft_folder(tmp_path), engine) == shlex.split(flags)


def test_the_highest_rank_counts(tmp_path):
    folder = peft_folder(tmp_path, r=16, rank_pattern={"qkv_proj": 48}, alpha_pattern={"qkv_proj": 144})
    assert "--max-lora-rank 64" in " ".join(command_for(folder, "vllm", engine_version=(0, 31, 0)))


def test_an_adapter_on_fused_experts_says_so(tmp_path):
    folder = peft_folder(tmp_path, configs.QWEN3_30B, ("mlp.experts", "mlp.experts.base_layer"))
    words = command_for(folder, "vllm", "TEP=2")
    assert "--enable-mixed-moe-lora-format" in words
    assert json.loads(words[-1]) == {"name": "my-adapter", "path": "/a", "is_3d_lora_weight": True}


@pytest.mark.parametrize(
    "settings",
    [
        {"use_dora": True},
        {"modules_to_save": ["norm"]},
        {"init_lora_weights": "pissa"},
        {"kasa_config": {"beta": 1}},
        {"peft_type": "PREFIX_TUNING"},
    ],
)
def test_an_adapter_that_the_engine_would_get_wrong_is_refused(tmp_path, settings):
    with pytest.raises(ShardplanError) as raised:
        command_for(peft_folder(tmp_path, **settings), "vllm")
    assert [found.code for found in raised.value.diagnostics] == ["adapter-not-served"]


def edited_with(folder, base, label="TP=1", path="/a"):
    served = load_served(str(folder))
    more = {"adapter": replace(served.adapter, path=path), "needs": Needs(adapter=served.adapter.settings)}
    return edit(base, label, **more)


def test_a_worker_keeps_its_other_adapters_and_a_second_edit_changes_nothing(tmp_path):
    folder = peft_folder(tmp_path)
    base = document("sglang", ["--max-lora-rank", "64", "--lora-paths", "other=/b"])
    text, deployed = edited_with(folder, base)
    assert " ".join(words_of(text)) == "--max-lora-rank 64 --enable-lora --lora-paths other=/b my-adapter=/a"
    assert [found.code for found in deployed.diagnostics] == ["load-adapter"]
    assert edited_with(folder, text)[0] == text


@pytest.mark.parametrize("place", ["out", "out/model", "out/model/shardplan_adapter.json"])
def test_a_run_stands_for_its_export(tmp_path, place):
    export = shutil.copytree(
        ROOT / "tests" / "released" / "format-1-jobs" / "exported-adapter", tmp_path / "out" / "model"
    )
    adapter = load_served(str(tmp_path / place), base_model=str(write_config(tmp_path / "base", "llama"))).adapter
    assert (adapter.name, adapter.path) == ("out", str(export))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{", "not valid JSON"),
        ("[]", "not a JSON object"),
        ('{"r": "8"}', "no positive rank"),
        ('{"r": 8}', "names no base model"),
        ('{"r": 8, "base_model_name_or_path": "/gone/model"}', "--base-model"),
    ],
)
def test_a_folder_that_cannot_be_served_names_the_cause(tmp_path, text, words):
    (tmp_path / "adapter_config.json").write_text(text)
    with pytest.raises(ShardplanError) as raised:
        load_served(str(tmp_path))
    assert words in " ".join(f"{found.message} {found.hint}" for found in raised.value.diagnostics)


def test_under_data_parallel_attention_each_adapter_is_listed_once_and_pinned(tmp_path):
    folder = peft_folder(tmp_path)
    first = edited_with(folder, document("sglang", ["--lora-paths", "other=/b"]), "DEP=2")[0]
    words = words_of(edited_with(folder, first, "DEP=2", "/moved")[0])
    assert [json.loads(each) for each in words[words.index("--lora-paths") + 1 :]] == [
        {"lora_name": "other", "lora_path": "/b", "pinned": True},
        {"lora_name": "my-adapter", "lora_path": "/moved", "pinned": True},
    ]


def test_tensorrt_llm_keeps_a_higher_rank_and_never_loses_another_adapter(tmp_path):
    folder = peft_folder(tmp_path)
    base = document("trtllm", ["--override-engine-args", '{"lora_config": {"max_lora_rank": 64}}'])
    text = edited_with(folder, base)[0]
    assert json.loads(words_of(text)[-1])["lora_config"] == {"max_lora_rank": 64, "lora_dir": ["/a"]}
    assert edited_with(folder, text)[0] == text
    with pytest.raises(ShardplanError, match="takes one adapter"):
        edited_with(folder, text, path="/other")


def test_a_scoring_head_changes_what_the_worker_does(tmp_path):
    folder = peft_folder(tmp_path, modules_to_save=["score"])
    save_file({"base_model.model.score.weight": np.zeros((3, 4096), np.float32)}, folder / "adapter_model.safetensors")
    text, deployed = edited_with(folder, document("vllm"))
    assert "--runner pooling --convert classify --max-lora-cls-labels 3" in " ".join(words_of(text))
    assert "worker-classifies" in [found.code for found in deployed.diagnostics]


def test_an_adapter_on_a_tower_needs_a_class_that_takes_one(tmp_path):
    model = configs.named(configs.QWEN3_VL, "Qwen3VLForConditionalGeneration") | {"hidden_size": 4096}
    assert "--enable-tower-connector-lora" in command_for(peft_folder(tmp_path, model, ("visual.attn.qkv",)), "vllm")


def test_an_adapter_of_another_model_is_refused(tmp_path):
    with pytest.raises(ShardplanError, match=r"hidden size of 4096, and .* has 8192"):
        load_served(str(peft_folder(tmp_path)), base_model=str(write_config(tmp_path / "large", configs.LLAMA_70B)))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--enable-lora --max-lora-rank 16", "needs --max-lora-rank 64, and the arguments have 16"),
        ("--max-lora-rank=16", "needs --max-lora-rank=64"),
        ("--lora-target-modules o_proj", "other layers"),
    ],
)
def test_check_holds_the_engines_arguments_against_the_adapter(tmp_path, arguments, words):
    result = checked(tmp_path, "llama", {"rank": 64}, {"engine": "vllm", "engine_args": arguments})
    assert [words in found.message for found in result.diagnostics if found.code == "adapter-flags"] == [True]


def test_sglangs_limits_rise_to_hold_its_adapters(tmp_path):
    limits = ["--max-loras-per-batch", "2", "--max-loaded-loras", "2"]
    text = edited_with(peft_folder(tmp_path), document("sglang", [*limits, "--lora-paths", "other=/b"]), "DEP=2")[0]
    assert words_of(text)[:4] == ["--max-loras-per-batch", "3", "--max-loaded-loras", "3"]
