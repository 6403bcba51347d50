"""The `tokenizer` section and what inspection records, up to the export."""

import json
import shutil
import sys

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from shardplan import ShardplanError, check_file, compile_file, inspect_model, load_plan
from shardplan.checking.tokenizers import ready_to_encode
from shardplan.schemas.plan.adapters import token_rows_in
from shardplan.schemas.spec import Model
from shardplan.training.export import export_checkpoint
from shardplan.training.loop import train
from tests.data.projects import PLAIN, Project, assistant, chat, save_byte_tokenizer, user
from tests.jobs import save_model, shardplan
from tests.ranks import run
from tests.training.conftest import one_process  # noqa: F401

ROW = chat(user("Tree?"), assistant("Oak."))
LORA = {"scheme": "lora", "rank": 8}
LONG_ENOUGH = {"batch_size": 1, "steps": 80, "optimizer": {"lr": 0.02}}


def errors_of(file):
    return [(each.code, each.path) for each in check_file(file).diagnostics if each.severity == "error"]


def with_weights(project, untrained=(), vocab_size=320):
    """The head's rows of the `untrained` tokens equal its last, which no token has."""
    save_model(project.model, "llama", **Project.CONFIG | {"vocab_size": vocab_size, "initializer_range": 0.2})
    weights = load_file(project.model / "model.safetensors")
    for index in project.tokenizer.convert_tokens_to_ids(list(untrained)):
        weights["lm_head.weight"][index] = weights["lm_head.weight"][-1] * 1.001
    save_file(weights, project.model / "model.safetensors", {"format": "pt"})
    project.init = "pretrained"
    return project


def trained(project, *rows, **sections):
    plan = load_plan(project.spec(rows, **sections))
    assert train(ready_to_encode(plan, project.folder), project.folder) == 0
    return project.folder / "out" / "model"


def answer_of(folder, loader):
    model, tokenizer = loader.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(ROW["messages"][:1], add_generation_prompt=True, return_tensors="pt")
    return tokenizer.decode(model.generate(**prompt, max_new_tokens=20)[0, prompt["input_ids"].shape[1] :])


def test_a_template_comes_from_a_name_a_file_or_another_model(project, tmp_path):
    chatml = "<|im_start|>user\nTree?<|im_end|>\n<|im_start|>assistant\n«Oak.<|im_end|>»"
    assert project.texts(ROW, tokenizer={"chat_template": "chatml"}) == [chatml]
    assert [each.text for each in load_plan(tmp_path / "job.json").tokenizer.new_tokens] == [
        "<|im_start|>",
        "<|im_end|>",
    ]
    (tmp_path / "mine.jinja").write_text("\ufeff!" + PLAIN)
    assert project.texts(ROW, tokenizer={"chat_template": "mine.jinja"})[0].startswith("!<|user|>Tree?")
    save_byte_tokenizer(tmp_path / "other", PLAIN.replace("<|end|>", "<|done|>"))
    for key in ("chat_template", "source"):
        (example,) = project.preview([ROW], tokenizer={key: "other"}).examples
        assert len([label for label in example.labels if label != -100]) == len("Oak.") + 1
        assert project.texts(ROW, tokenizer={key: "other"})[0].endswith("«Oak.<|done|>»")


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"chat_template": "absent.jinja"}, ("file-unreadable", "tokenizer.chat_template")),
        ({"chat_template": "broken.jinja"}, ("invalid-value", "tokenizer.chat_template")),
        ({"chat_template": "{{ messages"}, ("invalid-value", "tokenizer.chat_template")),
        ({"source": "./absent"}, ("model-not-found", "tokenizer.source")),
        ({"eos_token": "<|ned|>"}, ("invalid-value", "tokenizer.eos_token")),
        ({"train_tokens": ["<|ned|>"]}, ("invalid-value", "tokenizer.train_tokens.0")),
        ({"template_options": {"date": "soon"}}, ("invalid-value", "tokenizer.template_options.date")),
    ],
)
def test_a_bad_setting_has_its_place(project, tmp_path, settings, expected):
    (tmp_path / "broken.jinja").write_text("{% for m in messages %}")
    assert errors_of(project.spec([ROW], tokenizer=settings)) == [expected]


def test_a_missing_tokenizer_is_a_warning_beside_a_config_and_an_error_beside_weights(project):
    spec = with_weights(project).spec([{"text": "ab"}], tokenizer={"chat_template": "chatml"})
    for file in project.model.glob("tokenizer*"):
        file.unlink()
    assert errors_of(spec) == [("no-tokenizer", "model.source")]
    (project.model / "model.safetensors").unlink()
    assert {each.code for each in check_file(spec).diagnostics} == {"no-weights", "tokenizer-not-found"}


def test_a_plan_notices_another_tokenizer(project, tmp_path):
    assert compile_file(project.spec([ROW]), tmp_path / "plan.json").ok
    project.with_tokenizer("!" + PLAIN)
    assert errors_of(tmp_path / "plan.json") == [("plan-mismatch", "model.source")]
    assert not compile_file(tmp_path / "job.json", tmp_path / "plan.json", only_check=True).ok


def test_a_lock_file_checks_rows_without_torch_with_or_without_the_tokenizer(project, tmp_path, monkeypatch):
    with_weights(project, untrained=["<|end|>"])
    lock = inspect_model(Model(source=str(project.model)), tmp_path / "lock.json")
    assert lock.tokenizer.untrained_ids == (project.tokenizer.convert_tokens_to_ids("<|end|>"),)
    script = (
        "import sys, shardplan; found = shardplan.check_file(sys.argv[1]); "
        "print([each.code for each in found.diagnostics], {'torch', 'transformers'} & set(sys.modules))"
    )

    def checked(row, cache):
        monkeypatch.setenv("SHARDPLAN_CACHE", str(tmp_path / cache))
        spec = project.spec([row], model={"source": "lock.json"}, adapter=LORA)
        return run([sys.executable, "-c", script, spec], timeout=120).stdout.strip()

    assert checked(ROW, "cold") == "[] set()"
    assert checked({"prompt": "a" * 3000, "completion": "b"}, "cold") == "['row-too-long'] set()"
    fingerprint = load_plan(project.spec([ROW], model={"source": "lock.json"}, adapter=LORA)).fingerprint
    shutil.rmtree(project.model)
    assert checked(ROW, "colder") == "['tokenizer-not-found', 'weights-not-found'] set()"
    assert load_plan(tmp_path / "job.json").fingerprint == fingerprint
    assert checked(chat(user("a"), assistant("b", reasoning="c")), "colder") == "['bad-data'] set()"


@pytest.mark.usefixtures("one_process")
class TestRuns:
    def test_a_full_export_stops_at_its_end_of_turn(self, project):
        folder = trained(with_weights(project), ROW, train=LONG_ENOUGH)
        assert answer_of(folder, AutoModelForCausalLM) == "Oak.<|end|>"

    def test_stock_peft_answers_and_stops_with_a_template_whose_tokens_are_new(self, project):
        with_weights(project.with_tokenizer(None), vocab_size=258)
        folder = trained(project, ROW, adapter=LORA, tokenizer={"chat_template": "chatml"}, train=LONG_ENOUGH)
        assert answer_of(folder, AutoPeftModelForCausalLM) == "Oak.<|im_end|></s>"

    def test_an_untrained_end_of_turn_is_learnt_under_lora(self, project):
        folder = trained(with_weights(project, untrained=["<|end|>"]), ROW, adapter=LORA, train=LONG_ENOUGH)
        assert answer_of(folder, AutoPeftModelForCausalLM) == "Oak.<|end|></s>"

    @pytest.mark.parametrize(("untrained", "row"), [([], ROW), (["<|end|>"], {"text": "Oak."})])
    def test_an_ordinary_lora_job_gains_no_rows(self, project, untrained, row):
        folder = trained(with_weights(project, untrained), row, adapter=LORA, train={"steps": 1})
        assert not json.loads((folder / "adapter_config.json").read_text())["trainable_token_indices"]
        assert all("lora_" in name for name in load_file(folder / "adapter_model.safetensors"))

    def test_a_text_job_leaves_the_stops_and_the_tokenizer_as_they_were(self, project):
        folder = trained(with_weights(project), {"text": "Oak."}, train={"steps": 1})
        export_checkpoint(load_plan(project.folder / "job.json"), project.folder, project.folder / "again")
        for name in ("generation_config.json", "tokenizer.json", "tokenizer_config.json"):
            assert len({(each / name).read_bytes() for each in (folder, project.folder / "again", project.model)}) == 1

    def test_an_export_never_replaces_what_the_job_reads(self, project):
        base = trained(with_weights(project), ROW, train={"steps": 1})
        job = {"model": {"source": str(base)}, "adapter": LORA, "output": "second", "train": {"steps": 1}}
        trained(project, ROW, **job)
        with pytest.raises(ShardplanError, match="which this job reads"):
            export_checkpoint(load_plan(project.folder / "job.json"), project.folder, base)
        assert (base / "model.safetensors").exists()

    def test_the_template_that_alpaca_rows_fell_back_on_is_exported(self, project):
        with_weights(project.with_tokenizer(None))
        folder = trained(project, {"instruction": "Tree?", "output": "Oak."}, train=LONG_ENOUGH)
        assert answer_of(folder, AutoModelForCausalLM) == "Oak.</s>"

    def test_added_tokens_and_the_end_token_are_exported(self, project):
        settings = {"add_tokens": ["<tool>", "<stop>"], "eos_token": "<stop>"}
        folder = trained(
            with_weights(project, vocab_size=263), {"text": "a<tool>"}, tokenizer=settings, train={"steps": 1}
        )
        model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
        assert tokenizer.encode("<tool><stop>") == [263, 264] and tokenizer.eos_token_id == 264
        assert tokenizer.decode([263, 264], skip_special_tokens=True) == "<tool>"
        assert (
            model.generation_config.eos_token_id == [257, 264] and model(torch.tensor([[264]])).logits.shape[-1] == 265
        )

    def test_a_plan_compiled_without_weights_stops_with_the_key_to_set(self, project, tmp_path):
        with_weights(project, untrained=["<|end|>"])
        inspect_model(Model(source=str(project.model)), tmp_path / "lock.json")
        lock = json.loads((tmp_path / "lock.json").read_text())
        lock["tokenizer"]["untrained_ids"] = None
        (tmp_path / "lock.json").write_text(json.dumps(lock))
        job = {"model": {"source": "lock.json"}, "adapter": LORA, "train": {"steps": 1}}
        assert token_rows_in(load_plan(project.spec([ROW], **job)).adapters) is None
        with pytest.raises(ShardplanError, match=r'set tokenizer.train_tokens: \["<\|end\|>"\]'):
            trained(project, ROW, **job)
        folder = trained(project, ROW, **job, tokenizer={"train_tokens": ["<|end|>"]})
        assert json.loads((folder / "adapter_config.json").read_text())["trainable_token_indices"]


def test_check_names_an_untrained_token_that_only_the_rows_hold(project):
    with_weights(project, untrained=["<|tool|>"])
    assert errors_of(project.spec([{"text": "a<|tool|>"}], adapter=LORA)) == [
        ("untrained-token", "tokenizer.train_tokens")
    ]
    assert errors_of(project.spec(adapter=LORA, tokenizer={"train_tokens": []})) == errors_of(project.spec()) == []


def test_preview_explain_and_prepare_from_the_command_line(project, tmp_path):
    spec = project.spec([ROW, {"text": "a\x1b[2Jb"}], train={"batch_size": 1, "epochs": 2})
    shown = shardplan("preview", spec).stdout
    assert "<|assistant|>«Oak.<|end|>»" in shown and "\x1b" not in shown
    found = json.loads(shardplan("preview", spec, "--format", "json").stdout)
    ids = project.tokenizer.encode("<|user|>Tree?<|end|>\n<|assistant|>Oak.<|end|>")
    assert (found["examples"][0]["input_ids"], found["examples"][0]["labels"]) == (ids, [-100] * 9 + ids[9:])
    assert {"tokens": 21, "labelled_tokens": 11, "steps": 4}.items() <= found["counts"].items()
    assert "«Oak.<|end|>»" in shardplan("explain", spec).stdout and not (tmp_path / "out").exists()

    assert "2 examples" in shardplan("prepare", spec).stdout
    (tokens,) = (tmp_path / "out" / ".tokens").glob("*.arrow")
    written = tokens.stat().st_mtime_ns
    assert shardplan("run", spec).returncode == 0 and tokens.stat().st_mtime_ns == written


def test_an_unquoted_date_in_yaml_is_a_date(project, tmp_path):
    project.with_tokenizer("{{ strftime_now('%Y') }}" + PLAIN)
    text = "model: {source: model}\ncluster: {device: cpu}\ntokenizer: {template_options: {date: 2031-05-06}}\n"
    (tmp_path / "job.yaml").write_text(text)
    assert load_plan(tmp_path / "job.yaml").tokenizer.date == "2031-05-06"


def test_an_option_that_the_template_does_not_read_is_pointed_out(project):
    project.with_tokenizer("{{ greeting }}" + PLAIN)
    options = {"greeting": "Hi", "greting": "Ho", "date": "2026-03-31"}
    found = check_file(project.spec([chat(user("a"), assistant("b"))], tokenizer={"template_options": options}))
    noted = [each.path.rpartition(".")[2] for each in found.diagnostics if each.code == "option-without-effect"]
    assert found.ok and sorted(noted) == ["date", "greting"]
