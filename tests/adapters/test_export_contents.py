"""What an export holds besides the trained weights: the rest of its source, and a model card."""

import json
from unittest import mock

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from shardplan import Plan, ShardplanError, apply_plan, export_model
from shardplan.files import companions
from shardplan.runtime.saving import weight_writer
from shardplan.runtime.saving.model_card import model_card
from shardplan.schemas import codes
from shardplan.schemas.graph.sources import HubSource
from shardplan.schemas.plan import PlannedModel
from shardplan.schemas.runs import Results
from tests.adapters.models import HEAD, bottleneck, lora
from tests.adapters.test_selective_peft import IDS, perturbed
from tests.adapters.test_token_rows import start
from tests.jobs import plan_for, save_model, write_config
from tests.runs import CHAT_TEMPLATE, save_tokenizer
from tests.token_records import new_tokens, save_tokenizer_of_size

pytestmark = pytest.mark.usefixtures("one_process")
MERGED = lora(merge=True)
HUB = HubSource(id="owner/1e3", revision="abc", has_weights=True)


def save_model_with(folder, tensors, **changes):
    save_model(folder / "model", "llama")
    file = folder / "model/model.safetensors"
    save_file(load_file(file) | tensors, folder / "new", {"format": "pt"})
    (folder / "new").replace(file)
    write_config(folder / "model", json.loads((folder / "model/config.json").read_text()), **changes)
    return set(load_file(file)) - tensors.keys()


def tensors_in(folder):
    return {name: tensor for file in folder.glob("model*.safetensors") for name, tensor in load_file(file).items()}


def files_in(folder):
    return {file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()}


def test_tensors_that_are_not_built_are_kept_bit_for_bit(tmp_path):
    unbuilt = {
        "mtp.fc.weight": torch.randn(32, 64),
        "model.layers.2.mlp.up_proj.weight": torch.randn(48, 32).half(),
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.rand(4),  # transformers ignores it without a word
        "mtp.table": torch.arange(6),
        "mtp.input_scale": torch.tensor(2.0),
    }
    built = save_model_with(tmp_path, unbuilt)
    with mock.patch.object(weight_writer, "EXPORT_FILE_BYTES", 1):
        export_model(start(tmp_path, {}, MERGED, {}, precision="bf16"), tmp_path / "out", tmp_path)
    exported = tensors_in(tmp_path / "out")
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())["weight_map"]
    assert exported.keys() == index.keys() == built | unbuilt.keys()
    assert len({index[name] for name in unbuilt}) == len(unbuilt)  # each was written before the next was read
    torch.testing.assert_close({name: exported[name] for name in unbuilt}, unbuilt, rtol=0, atol=0)
    assert "5 of the source's tensors" in (tmp_path / "out/README.md").read_text()
    AutoModelForCausalLM.from_pretrained(tmp_path / "out")


def test_unbuilt_tensors_are_dequantised_and_grow_with_the_vocabulary(tmp_path):
    small, head = torch.randn(8, 16).to(torch.float8_e4m3fn), torch.randn(256, 32).bfloat16()
    scales = {"mtp.fc.weight_scale_inv": torch.tensor([[0.5, 2.0]]), "mtp.fc.input_scale": torch.tensor(1.0)}
    unbuilt = {"mtp.fc.weight": small, "mtp.bias": torch.randn(8), "mtp.out.weight": head, "mtp.ids": torch.arange(256)}
    fp8 = {"quant_method": "fp8", "weight_block_size": [8, 8]}
    built = save_model_with(tmp_path, unbuilt | scales, quantization_config=fp8)
    save_tokenizer_of_size(tmp_path / "model")
    export_model(start(tmp_path, {}, None, new_tokens(2), precision="bf16"), tmp_path / "out", tmp_path)
    exported = tensors_in(tmp_path / "out")
    expected = {
        "mtp.fc.weight": (small.float() * torch.tensor([0.5] * 8 + [2.0] * 8)).bfloat16(),
        "mtp.bias": unbuilt["mtp.bias"],
        "mtp.out.weight": torch.cat([head, head.double().mean(0).float().bfloat16().expand(2, -1)]),
        "mtp.ids": torch.tensor([*range(256), 0, 0]),
    }
    torch.testing.assert_close({name: exported[name] for name in exported.keys() - built}, expected, rtol=0, atol=0)


def test_an_export_that_would_lack_them_fails_and_leaves_the_earlier_one(tmp_path):
    save_model_with(tmp_path, {"mtp.fc.weight": torch.ones(2)})
    sharded = start(tmp_path, {}, None, {})
    export_model(sharded, tmp_path / "out", tmp_path)
    save_model(tmp_path / "model", "llama")
    with pytest.raises(ShardplanError, match=r"no longer hold mtp\.fc\.weight"):
        export_model(sharded, tmp_path / "out", tmp_path)
    assert "mtp.fc.weight" in tensors_in(tmp_path / "out") and not list(tmp_path.glob(".out*"))


@pytest.mark.parametrize("tokenizer", [{}, {"add_tokens": ["<new>"]}], ids=["as it is", "changed"])
def test_known_files_of_the_source_are_kept_and_private_ones_are_not(tmp_path, monkeypatch, tokenizer):
    auto_map = {"AutoModel": "modeling_x.X", "AutoConfig": "owner/other--private.Config", "AutoY": "../outside.Y"}
    save_model_with(tmp_path, {}, auto_map=auto_map)
    templates = {"default": CHAT_TEMPLATE, "tool_use": "{{ '' }}" + CHAT_TEMPLATE}
    save_tokenizer(tmp_path / "model", templates)
    kept = {
        "LICENSE": "",
        "Notice.txt": "",
        "video_preprocessor_config.json": "{}",
        "audio_tokenizer_config.json": "{}",
        "qformer_tokenizer/vocab.txt": "",
        "processor_config.json": json.dumps({"image_processor": {"auto_map": {"A": [None, "images.Fast"]}}}),
        "images.py": "",
        "modeling_x.py": "from .layers import Layer\nfrom . import shared\nfrom .. import outside\nimport private",
        "layers.py": "from .modeling_x import X",
        "shared.py": "not python",
    }
    private = ["private.py", "../outside.py", "tokenizer_training.py", ".env", "license_key.txt", "data/vocab.txt"]
    private += ["tokenizer_corpus.jsonl", "vocab.xlsx", "churn.model"]
    for name, text in (kept | dict.fromkeys([*private, "README.md"], "private")).items():
        (tmp_path / "model" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "model" / name).write_text(text)
    sharded = apply_plan(plan_for(tmp_path, adapter=MERGED, tokenizer=tokenizer), tmp_path)
    monkeypatch.chdir(tmp_path)
    export_model(sharded, "out", ".")

    found = files_in(tmp_path / "out")
    assert found >= {*kept, "additional_chat_templates/tool_use.jinja", "generation_config.json"}
    assert not [name for name in found if (tmp_path / "out" / name).read_bytes() == b"private"]
    assert AutoTokenizer.from_pretrained("out").chat_template == templates
    assert found - {".shardplan-export"} == json.loads((tmp_path / "out/.shardplan-export").read_text())["files"].keys()


@pytest.mark.parametrize(
    ("tokenizer", "is_kept"), [({"add_tokens": ["<a>"]}, True), ({"chat_template": "chatml"}, False)]
)
def test_a_processors_own_template_goes_only_if_the_job_changed_the_template(tmp_path, tokenizer, is_kept):
    save_model_with(tmp_path, {})
    save_tokenizer(tmp_path / "model")
    (tmp_path / "model" / "chat_template.json").write_text('{"chat_template": "<image>"}')
    export_model(apply_plan(plan_for(tmp_path, tokenizer=tokenizer), tmp_path), tmp_path / "out", tmp_path)
    assert ("chat_template.json" in files_in(tmp_path / "out")) == is_kept


def test_a_hub_that_is_out_of_reach_does_not_cost_the_export(tmp_path, capsys):
    def only_cached(source, base, patterns):
        if "LICENSE" in patterns:
            raise ShardplanError(codes.MODEL_NOT_FOUND.at("", "cannot download it", ""))
        return tmp_path

    (tmp_path / "tokenizer.json").write_text("{}")
    with mock.patch.object(companions, "fetch_files", only_cached):
        companions.copy_companions(HUB, tmp_path, tmp_path / "out", with_tokenizer=True, with_template=True)
    assert files_in(tmp_path / "out") == {"tokenizer.json"}
    assert "only the source's cached files: cannot download it" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("adapter", "library"),
    [
        (None, "transformers"),
        (MERGED, "transformers"),
        (lora(), "peft"),
        ([HEAD, lora()], "peft"),
        (bottleneck(), "shardplan"),
    ],
)
def test_the_cards_code_loads_the_trained_model(tmp_path, adapter, library):
    save_model(tmp_path / "model", "llama")
    paths = {"source": tmp_path / "model", "data": {"path": str(tmp_path / "rows.jsonl")}}
    sharded = perturbed(apply_plan(plan_for(tmp_path, adapter=adapter, **paths), tmp_path))
    export_model(sharded, tmp_path / "out", tmp_path, Results(step=1200, first_loss=2.5, loss=1.25, eval_loss=1.5))
    card = ModelCard.load(tmp_path / "out/README.md")
    assert (card.data.library_name, card.data.base_model, card.data.datasets) == (library, None, None)
    assert all(text in card.text for text in ("`rows.jsonl`", "first step: 2.5", "1,200: 1.25", "1,200: 1.5"))
    assert tmp_path.name not in card.content

    code, names = card.text.split("```")[1].removeprefix("python"), {}
    exec(code.replace("path/to/this/folder", str(tmp_path / "out")), names)
    with sharded.evaluating():
        logits, expected = names["model"](input_ids=IDS).logits, sharded.module(input_ids=IDS).logits
    assert (logits - (expected[:, -1] if logits.ndim == 2 else expected)).abs().max() < 1e-4


def test_the_card_names_hub_ids_and_keeps_the_users_text_as_text(tmp_path):
    write_config(tmp_path / "model", "llama")
    sources = [
        {"path": "hf://datasets/owner/rows@v1", "split": "train[:20%]", "subset": "a`b"},
        {"path": "hf://datasets/null"},
        {"path": "hf://datasets/a: b\n---"},
        {"path": "owner/<img src=x>\n# title.jsonl"},
    ]
    plan = plan_for(tmp_path, adapter=lora(), data={"sources": sources})
    plan = Plan(**plan.fields_except("model"), model=PlannedModel(**plan.model.fields_except("source"), source=HUB))
    card = ModelCard(model_card(plan, None, tmp_path / "model", 0))
    assert card.data.to_dict() == {
        "library_name": "transformers",
        "base_model": "owner/1e3",
        "datasets": ["owner/rows", "null"],
        "pipeline_tag": "text-generation",
        "tags": ["shardplan", "lora"],
    }
    assert [line for line in card.text.splitlines() if line.startswith("- Data")] == [
        "- Data: `owner/rows@v1`, subset `` a`b ``, split `train[:20%]`",
        "- Data: `null`",
        r"- Data: `a: b\n---`",
        r"- Data: `<img src=x>\n# title.jsonl` (local)",
    ]
    assert "Results" not in card.text
