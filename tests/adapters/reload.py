"""In a fresh process: loads each exported folder in every way that it offers, and prints the largest errors."""

import json
import sys
from pathlib import Path

import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, BitsAndBytesConfig

from shardplan import load_adapted


def with_stock_peft(folder, expected):
    config, options = json.loads((folder / "adapter_config.json").read_text()), {}
    if "qlora" in (folder / "shardplan_adapter.json").read_text():
        nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
        options = {"quantization_config": nf4, "device_map": "cpu"}
    if config["task_type"] == "SEQ_CLS":
        loader, options = AutoModelForSequenceClassification, options | {"num_labels": expected.shape[-1]}
    else:
        loader = AutoModelForCausalLM
    base = loader.from_pretrained(config["base_model_name_or_path"], dtype=torch.float32, **options)
    for module in base.modules():
        module.support_avx512bf16_for_cpu = False  # that kernel rounds to bf16
    return PeftModel.from_pretrained(base, folder)


def loaded(folder, expected):
    adapter = folder / "adapter" if (folder / "config.json").exists() else folder
    yield "ours", load_adapted(adapter)
    if adapter != folder:
        yield "merged", AutoModelForCausalLM.from_pretrained(folder)
    if (adapter / "adapter_config.json").exists():
        yield "peft", with_stock_peft(adapter, expected)


@torch.no_grad()
def errors_of(job):
    saved = load_file(job / "expected.safetensors")
    for way, model in loaded(job / "out", saved["logits"]):
        logits = model(input_ids=saved["ids"]).logits
        # A classifier gives only the last position, and peft also gives those of a prompt.
        logits = logits[:, None] if logits.ndim == 2 else logits[:, -saved["ids"].shape[1] :]
        yield way, (logits - saved["logits"][:, -logits.shape[1] :]).abs().max().item()


if __name__ == "__main__":
    print(json.dumps({job: dict(errors_of(Path(job))) for job in sys.argv[1:]}))
