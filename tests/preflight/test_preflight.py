"""What `check` and `run` say of the files on this machine. Both give the same error, and before torch is imported."""

import json
import os
import shutil
import sys

import pytest
from safetensors.torch import load_file, save_file
from torch import nn

from shardplan import check_file, compile_file, compile_module, inspect_model
from shardplan.checking.preflight import machine
from shardplan.schemas.spec import Model
from tests.adapters.models import MODELS
from tests.commands import command
from tests.damage import DAMAGE, DAMAGE_TO_SHARDS, edit_json
from tests.data.projects import PLAIN, assistant, chat, save_byte_tokenizer, system, user
from tests.jobs import LORA, id_rows, save_model
from tests.ranks import run

pytestmark = pytest.mark.usefixtures("one_process")
CHAT = [chat(system("s"), user("a"), assistant("b"))] * 2
CAUSES = {
    "truncated weights": "is truncated or damaged",
    "empty weights": "is truncated or damaged",
    "weights are a pointer": "is a Git LFS pointer",
    "a tensor is missing": "lack 1 of the model's tensors",
    "a tensor is shorter": "has the shape",
    "a tensor is in 8 bits": "is stored as I8",
    "tensors have other names": "of the model's tensors, first model.embed_tokens.weight",
    "truncated tokenizer": "tokenizer.json is truncated or damaged",
    "tokenizer is a pointer": "tokenizer.json is a Git LFS pointer",
    "truncated generation config": "generation_config.json is truncated",
    "output is a file": "out is not a folder",
    "output is a broken link": "out is not a folder",
    "output holds a model": "holds results",
    "a shard is missing": "weight files are missing",
    "the index is missing": "no index that lists it",
    "truncated index": "does not list the weight files",
}


def assert_both_refuse(file, cause):
    for name in ("check", "run"):
        code, said = command(name, file)
        assert code == 1 and cause in said and ": ok" not in said, said


@pytest.mark.parametrize("damage", DAMAGE | DAMAGE_TO_SHARDS)
def test_what_is_here_and_broken_is_an_error(project, damage):
    (DAMAGE | DAMAGE_TO_SHARDS)[damage](project.folder)
    assert_both_refuse(project.spec(id_rows()), CAUSES[damage])
    assert not (project.folder / "out" / "job.json").exists()


def test_the_first_mistakes_of_a_new_user(project):
    assert_both_refuse(project.spec(id_rows(), output=None), "a run needs output")
    assert_both_refuse(project.spec(output="rows.jsonl/runs/a"), "rows.jsonl is not a folder")
    assert_both_refuse(project.spec(train={"optimizer": {"lr": 0}}), "nothing is learnt")
    assert_both_refuse(project.spec([{"input_ids": [1, 320]}]), "token 320")
    assert_both_refuse(project.spec(id_rows(1), data={"eval": {"fraction": 0.1}}), "held out")
    save_byte_tokenizer(
        project.model, "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + PLAIN
    )
    assert_both_refuse(project.spec(CHAT), "refuses it: no")
    save_byte_tokenizer(project.model, None)
    assert_both_refuse(project.spec(), "chat template")
    save_byte_tokenizer(project.model, tokens=[f"<{number}>" for number in range(70)])
    assert_both_refuse(project.spec([{"text": "<69>"}]), "vocabulary")
    for file in project.model.glob("tokenizer*"):
        file.unlink()
    assert_both_refuse(project.spec(), "no tokenizer files")


def test_a_whole_job_leaves_nothing_unchecked_and_runs(project):
    rows = [{"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}]
    spec = project.spec(rows, cluster={"device": "cpu", "host_memory_gib": 8})
    code, said = command("check", "--strict", spec)
    assert code == 0 and "not checked" not in said
    assert command("run", spec)[0] == 0


@pytest.mark.parametrize(
    ("model", "change"),
    [
        ("llama", {"intermediate_size": 64}),
        ("llama", {"num_hidden_layers": 3}),
        ("gpt2", {"n_positions": 32}),
        ("tied_llama", {"tie_word_embeddings": False}),
        ("qwen3_moe", {"moe_intermediate_size": 8}),
        ("qwen3_moe", {"moe_intermediate_size": 24}),
        ("granitemoe", {"intermediate_size": 16}),
    ],
)
def test_weights_are_held_against_the_config(project, model, change):
    shutil.rmtree(project.model)
    save_model(project.model, MODELS[model])
    assert check_file(project.spec(id_rows())).ok
    edit_json(project.model / "config.json", **change)
    assert_both_refuse(project.spec(), "bad-weights")


def test_extra_tensors_are_allowed_and_hide_no_missing_expert(project):
    shutil.rmtree(project.model)
    save_model(project.model, "qwen3_moe")
    file = project.model / "model.safetensors"
    tensors = {name: each.clone() for name, each in load_file(file).items()}
    tensors |= {f"mtp.{name}": each.clone() for name, each in tensors.items()}
    save_file(tensors, file)
    assert check_file(project.spec(id_rows())).ok
    del tensors["model.layers.1.mlp.experts.7.up_proj.weight"]
    save_file(tensors, file)
    assert_both_refuse(project.spec(), "model.layers.1.mlp.experts")


def test_a_saved_adapter_is_checked_for_a_spec_and_for_a_module(project):
    assert command("run", project.spec(id_rows(), adapter=LORA))[0] == 0
    weights = project.folder / "out/model/adapter_model.safetensors"
    os.truncate(weights, weights.stat().st_size - 9)
    adapter = LORA | {"init_from": str(weights.parent)}
    assert_both_refuse(project.spec(adapter=adapter, output="next"), "has no readable adapter_model")
    report = compile_module(
        nn.Sequential(nn.Linear(4, 4)), {"cluster": {"device": "cpu"}, "adapter": adapter | {"targets": ["0"]}}
    )
    assert [each.code for each in report.diagnostics] == ["bad-adapter"]


def test_weights_in_another_format_are_an_error(project):
    for file in project.model.glob("model*"):
        file.unlink()
    (project.model / "pytorch_model.bin").touch()
    assert_both_refuse(project.spec(id_rows()), "has pytorch_model.bin")


def test_what_is_not_here_is_a_warning_and_is_listed(project, monkeypatch):
    for file in project.model.iterdir():
        if file.name != "config.json":
            file.unlink()
    monkeypatch.setattr(machine, "find_spec", lambda name: None)
    spec = project.spec(train={"tensorboard": True, "wandb": True})
    code, said = command("check", spec)
    listed = "the weights, the tokenizer, the data, the package tensorboard, the package wandb, host memory"
    assert code == 0 and f"not checked: {listed}\n" in said and "error" not in said
    assert json.loads(command("check", "--format", "json", spec)[1])["unchecked"] == listed.split(", ")
    code, said = command("run", spec)
    assert code == 1 and all(each in said for each in ("no safetensors", "does not exist", "shardplan[tensorboard]"))


def test_a_missing_package_fails_a_strict_check(project, monkeypatch):
    monkeypatch.setattr(machine, "find_spec", lambda name: None)
    assert command("check", "--strict", project.spec(id_rows(), train={"tensorboard": True}))[0] == 1


def test_a_spec_that_only_sizes_a_job_needs_no_output(project):
    assert command("check", project.spec(output=None))[0] == 0
    spec = project.spec(output=None)
    edit_json(spec, data=None)
    assert command("check", "--strict", spec)[0] == 0


def test_only_a_run_is_held_against_this_machines_memory(project, monkeypatch):
    monkeypatch.setattr(machine, "total_host_bytes", lambda: 2**16)
    assert command("check", "--strict", project.spec(id_rows()))[0] == 0
    code, said = command("run", project.spec())
    assert code == 1 and "host-does-not-fit" in said and "this one has 64.0 KiB" in said


def test_a_config_that_is_edited_after_compiling_is_noticed(project):
    plan, config = project.folder / "plan.json", project.model / "config.json"
    compile_file(project.spec(id_rows()), plan).unwrap()
    edit_json(config, transformers_version="9")
    assert check_file(plan).ok
    shutil.copy(config, project.model / "original.json")
    edit_json(config, rms_norm_eps=0.1)
    assert check_file(project.spec(model={"source": "model/original.json"})).ok
    assert_both_refuse(plan, "its rms_norm_eps has changed")


def test_a_folder_that_this_job_cannot_go_on_in_is_refused(project):
    assert command("run", project.spec(id_rows(), train={"steps": 2}))[0] == 0
    assert_both_refuse(project.spec(train={"steps": 2, "seed": 1}), "train.seed was 0 and is 1")
    assert command("explain", project.spec(train={"seed": 1}))[0] == 0
    (project.folder / "out" / "checkpoints" / "step-2" / ".metadata").unlink()
    assert check_file(project.spec(train={"steps": 2})).ok
    assert_both_refuse(project.spec(train={"steps": 3}), "no checkpoint in")


WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
from tests.commands import command
for name in ("check", "run"):
    print(command(name, sys.argv[1]))
"""


def test_a_lock_file_finds_damage_without_torch_and_passes_without_the_model(project):
    inspect_model(Model(source=str(project.model)), project.folder / "lock.json")
    spec = project.spec(id_rows(), model={"source": "lock.json"})
    DAMAGE["a tensor is shorter"](project.folder)
    result = run([sys.executable, "-c", WITHOUT_TORCH, spec], timeout=60)
    assert result.stdout.count("has the shape") == 2, result.stderr
    shutil.rmtree(project.model)
    code, said = command("check", "--strict", spec)
    assert code == 0 and "not checked: the weights" in said
    assert "has no weights on this machine" in command("run", spec)[1]


def test_a_files_name_cannot_start_a_line_or_a_command(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    for name in ("a\n::error::b.json", "::error::b.json"):
        shutil.copy(project.spec(id_rows()), name)
        code, said = command("check", "--format", "github", name)
        assert code == 0 and said.count("\n") == 1 and not said.startswith("::")


def test_every_part_of_a_diffusion_pipeline_is_checked(tmp_path):
    pytest.importorskip("diffusers")
    from tests.adapters.pipelines import save_pipeline, write_images

    save_pipeline(tmp_path / "model")
    write_images(tmp_path / "images")
    spec = {"model": {"source": "model"}, "cluster": {"device": "cpu"}, "adapter": {"scheme": "sdlora"}}
    (tmp_path / "job.json").write_text(json.dumps(spec | {"data": {"path": "images"}, "output": "out"}))
    assert check_file(tmp_path / "job.json").ok
    parts = ("vae/*.safetensors", "text_encoder/*.safetensors", "scheduler/*.json", "tokenizer/*.json")
    for file in (min(tmp_path.glob(each)) for each in (*(f"model/{part}" for part in parts), "images/*.png")):
        whole = file.read_bytes()
        file.write_bytes(whole[:20])
        code, said = command("check", tmp_path / "job.json")
        assert code == 1 and file.name in said
        file.write_bytes(whole)
    shutil.rmtree(tmp_path / "model" / "vae")
    assert_both_refuse(tmp_path / "job.json", "the pipeline's vae")
