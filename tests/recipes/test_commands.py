"""`import`, and the commands that take a recipe in place of a spec."""

import json
from pathlib import Path

import pytest

from shardplan import check_file, load_plan, read_spec
from shardplan.cli.output import with_devices
from tests.commands import command
from tests.data.projects import Project
from tests.jobs import save_model, write_rows
from tests.recipes.samples import AXOLOTL, TRL, dataset
from tests.training.conftest import one_process  # noqa: F401

RECIPE = """\
base_model: model
datasets:
  - path: data/rows.jsonl
    type: completion
adapter: lora
lora_r: 2
lora_alpha: 4
lora_target_modules:
  - q_proj
  - v_proj
sequence_len: 16
micro_batch_size: 2
max_steps: 2
learning_rate: 1e-3
gradient_checkpointing: true
wandb_project:
logging_steps: 1
output_dir: ./out
"""
FILE, ON_CPU = Path("configs/recipe.yml"), ("--gpus", 1, "--device", "cpu")


@pytest.fixture
def project(here, tmp_path):
    save_model(tmp_path / "model", "llama", **Project.CONFIG)
    Project(tmp_path).with_tokenizer()
    Path("data").mkdir()
    write_rows(Path("data/rows.jsonl"), [{"text": f"row {index}"} for index in range(4)])
    here.write(FILE, RECIPE)


def checked(text, *overrides):
    FILE.write_text(text)
    return check_file(FILE, overrides=with_devices(overrides, 1, "cpu")).diagnostics


@pytest.mark.usefixtures("project")
def test_the_written_spec_is_the_recipes_job_from_any_folder():
    for spec in ("configs/spec.yaml", "specs/deep/spec.yaml"):
        code, said = command("import", FILE, *ON_CPU, "-o", spec)
        assert code == 0
        assert "left out: gradient_checkpointing" in said
        assert check_file(spec).ok
    assert load_plan("configs/spec.yaml") == load_plan(FILE, with_devices((), 1, "cpu"))
    assert read_spec("specs/deep/spec.yaml").output == "../../out"
    text = Path("configs/spec.yaml").read_text()
    assert "# micro_batch_size 2 x gradient_accumulation_steps 1 x 1 GPUs" in text


def test_import_needs_neither_the_model_nor_the_data(here):
    code, said = command("import", here.write("recipe.yaml", AXOLOTL), "--gpus", 8, "--device", "h100-80gb")
    assert code == 0
    assert "lr: 0.0001" in said


def test_only_an_unedited_import_is_overwritten(here):
    recipe, spec = here.write("recipe.yaml", AXOLOTL), Path("spec.yaml")
    assert [command("import", recipe, *ON_CPU, "-o", spec)[0] for _ in range(2)] == [0, 0]
    spec.write_text(edited := spec.read_text().replace("0.0001", "0.5"))
    assert [command("import", recipe, *ON_CPU, "-o", each)[0] for each in (spec, recipe)] == [2, 2]
    assert spec.read_text() == edited


@pytest.mark.parametrize(
    ("content", "options", "words"),
    [
        (AXOLOTL, ("--gpus", 2), "add --gpus and --device"),
        (AXOLOTL, ("--gpus", 2, "--device", "h10"), "h10"),
        (AXOLOTL | {"relora": True}, ON_CPU, "ReLoRA"),
        ({"model": {"source": "a"}}, ON_CPU, "is not a recipe"),
        ("- a list", ON_CPU, "is not a recipe"),
    ],
)
def test_a_failed_import_writes_nothing(here, content, options, words):
    code, said = command("import", here.write("recipe.yaml", content), *options, "-o", "spec.yaml")
    assert (code, words in said, Path("spec.yaml").exists()) == (1, True, False)


def test_text_from_a_recipe_stays_text(here):
    names = {"output_dir": "a\ntrain: {steps: 1} # b", "tokens": ["no", "1e3", "a: b", "'", "~", ".5", "é\u2028"]}
    assert command("import", here.write("a\nb: 1.yaml", AXOLOTL | names), *ON_CPU, "-o", "spec.yaml")[0] == 0
    spec = read_spec("spec.yaml")
    assert (spec.output, list(spec.tokenizer.add_tokens)) == tuple(names.values())


@pytest.mark.usefixtures("project")
def test_diagnostics_point_at_the_recipes_lines_and_name_its_keys():
    def errors(*change):
        found = checked(RECIPE.replace(*change))
        return [(each.line, each.path, each.message) for each in found if each.severity == "error"]

    ((line, path, message),) = errors("v_proj", "w_proj")
    assert (line, path, "w_proj" in message) == (10, "lora_target_modules.1", True)
    assert errors("wandb_project:", "min_sample_len: 99") == [
        (16, "min_sample_len", "min_sample_len=99 is above sequence_len=16, so no example is left")
    ]
    assert [each[:2] for each in errors("sequence_len: 16", "sequence_len: 1")] == [(11, "sequence_len")]


@pytest.mark.usefixtures("project")
def test_the_last_of_a_repeated_key_counts_with_a_warning():
    warnings = [each for each in checked(RECIPE + "lora_r: 8\n") if each.severity == "warning"]
    assert [(each.code, each.line) for each in warnings] == [("repeated-key", 19)]
    assert read_spec(FILE, with_devices((), 1, "cpu")).adapter.rank == 8


@pytest.mark.usefixtures("project")
def test_set_takes_keys_of_the_recipe_and_of_a_spec():
    overrides = ["micro_batch_size=3", "adapter=qlora", "adapter.rank=5", "data.path=other.jsonl", "cluster.nodes=2"]
    spec = read_spec(FILE, with_devices(overrides, 4, "l4"))
    assert (spec.train.batch_size, spec.adapter.scheme, spec.adapter.rank) == (24, "qlora", 5)
    assert spec.data.path == "../other.jsonl"


def test_set_replaces_what_cannot_stand_beside_it(here):
    recipe = AXOLOTL | {"sample_packing": True, "chat_template": "metharme"} | dataset(type="chat_template")
    overrides = ["train.steps=5", "train.batch_size=3", "tokenizer.chat_template=chatml", "seed=null"]
    spec = here.spec(recipe, *overrides)
    assert spec["train"].keys().isdisjoint(("epochs", "batch_tokens"))
    assert spec["tokenizer"] == {"chat_template": "chatml"}


def test_a_credential_is_neither_printed_nor_written(here):
    code, said = command("import", here.write("recipe.yaml", TRL | {"hub_token": "hf_abc"}), *ON_CPU)
    assert (code, "left out: hub_token" in said, "hf_abc" in said) == (0, True, False)


@pytest.mark.usefixtures("project", "one_process")
def test_every_command_takes_a_recipe_and_says_what_it_left_out():
    for name in ("check", "search", "explain", "preview", "run"):
        code, said = command(name, FILE, *ON_CPU)
        assert (name, code, said.count("left out: gradient_checkpointing")) == (name, 0, 1)
    assert json.loads(Path("out/model/adapter_config.json").read_text())["r"] == 2
    assert command("export", FILE, *ON_CPU, "--merge", "-o", "merged")[0] == 0
