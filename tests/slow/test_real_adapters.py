"""Adapters on published weights, from the command line to a model that stock peft loads."""

import json

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from tests.jobs import shardplan, write_rows
from tests.ranks import ROOT

pytestmark = pytest.mark.slow
SMOL, GRANITE = "HuggingFaceTB/SmolLM2-135M", "ibm-granite/granite-3.1-1b-a400m-instruct"


@torch.no_grad()
def mean_loss(model, rows):
    total = sum(
        model(input_ids=ids, labels=ids).loss * (ids.numel() - 1) for ids in (torch.tensor([row]) for row in rows)
    )
    return total.item() / sum(len(row) - 1 for row in rows)


@pytest.mark.parametrize(
    ("model", "parallel", "adapter", "rate"),
    [
        pytest.param(SMOL, {"shard": 2}, {"scheme": "lora", "variant": "nemo"}, 1e-3, id="lora"),
        pytest.param(SMOL, {"shard": 2}, {"scheme": "qlora"}, 1e-3, id="qlora"),
        pytest.param(SMOL, {"replicate": 2}, {"scheme": "ia3"}, 2e-2, id="ia3"),
        pytest.param(GRANITE, {"shard": 2, "expert": 2}, {"rank": 4, "targets": ["mlp"]}, 1e-3, id="experts"),
    ],
)
def test_the_losses_are_those_of_stock_libraries(tmp_path, model, parallel, adapter, rate):
    lines = (ROOT / "examples" / "calendar.jsonl").read_text().splitlines()[:2]
    texts = [row["prompt"] + row["completion"] for row in map(json.loads, lines)]
    rows = AutoTokenizer.from_pretrained(model)(texts)["input_ids"]
    write_rows(tmp_path / "train.jsonl", [{"input_ids": ids} for ids in rows])
    spec = {
        "model": {"source": model},
        "cluster": {"devices_per_node": 2, "device": "cpu"},
        "parallel": parallel,
        "precision": "fp32",
        "adapter": adapter,
        "data": {"path": "train.jsonl", "max_length": 256, "eval": {"path": "train.jsonl"}},
        "train": {"batch_size": 2, "steps": 3, "optimizer": {"lr": rate}},
        "output": "run",
    }
    (tmp_path / "job.json").write_text(json.dumps(spec))
    result = shardplan("run", tmp_path / "job.json", timeout=900)
    assert result.returncode == 0, result.stderr
    first, *_, last = map(json.loads, (tmp_path / "run" / "metrics.jsonl").read_text().splitlines())
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    options = {"quantization_config": nf4, "device_map": "cpu"} if adapter.get("scheme") == "qlora" else {}
    stock = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, **options)
    for module in stock.modules():
        module.support_avx512bf16_for_cpu = False  # that kernel rounds to bf16
    assert first["loss"] == pytest.approx(mean_loss(stock, rows), rel=1e-4)
    assert last["eval_loss"] < first["loss"] - 0.1
    assert last["eval_loss"] == pytest.approx(
        mean_loss(PeftModel.from_pretrained(stock, tmp_path / "run/model"), rows), rel=1e-4
    )
