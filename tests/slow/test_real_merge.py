"""A short bf16 run on published weights keeps what it learnt when its adapter is merged. `-s` prints the losses."""

import json

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.jobs import shardplan, write_rows
from tests.ranks import ROOT

pytestmark = pytest.mark.slow
SMOL = "HuggingFaceTB/SmolLM2-135M"
STEPS, BATCH, HELD_OUT = 12, 2, 32


@torch.no_grad()
def mean_loss(model, rows):
    losses = [model(input_ids=ids, labels=ids).loss * (ids.numel() - 1) for ids in map(torch.tensor, zip(rows))]
    return sum(losses).item() / sum(len(row) - 1 for row in rows)


def held_out_losses(folder, texts, max_length=64):
    """Each model has bf16 weights, and is evaluated in fp32 so that only its weights differ."""
    rows = [ids[:max_length] for ids in AutoTokenizer.from_pretrained(SMOL)(texts)["input_ids"]]
    write_rows(folder / "train.jsonl", [{"input_ids": ids} for ids in rows[: STEPS * BATCH]])
    spec = {
        "model": {"source": SMOL},
        "cluster": {"device": "cpu"},
        "precision": "bf16",
        "adapter": {"scheme": "lora", "merge": True},
        "data": {"path": "train.jsonl", "max_length": max_length},
        "train": {"batch_size": BATCH, "steps": STEPS},
        "output": "run",
    }
    (folder / "job.json").write_text(json.dumps(spec))
    result = shardplan("run", folder / "job.json", timeout=1500)
    assert result.returncode == 0, result.stderr

    held_out = rows[-HELD_OUT:]
    base = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    losses = {"base": mean_loss(base, held_out)}
    adapted = PeftModel.from_pretrained(base, folder / "run/model/adapter")
    losses["adapter"] = mean_loss(adapted, held_out)
    nearest = adapted.merge_and_unload()
    for weight in nearest.parameters():
        weight.data = weight.data.bfloat16().float()
    losses["nearest"] = mean_loss(nearest, held_out)
    losses["export"] = mean_loss(
        AutoModelForCausalLM.from_pretrained(folder / "run/model", dtype=torch.float32), held_out
    )
    return losses


def test_the_merged_export_keeps_the_gain(tmp_path):
    rows = map(json.loads, (ROOT / "examples" / "calendar.jsonl").read_text().splitlines())
    losses = held_out_losses(tmp_path, [row["prompt"] + row["completion"] for row in rows])
    print(losses)
    gain = {name: losses["base"] - loss for name, loss in losses.items()}
    assert gain["adapter"] > 0.05
    assert gain["nearest"] < 0.95 * gain["adapter"] <= gain["export"]
