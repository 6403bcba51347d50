import json
import re

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.jobs import shardplan, write_rows
from tests.ranks import ROOT, torchrun

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("model", "parallel", "adapter"),
    [
        ("ibm-granite/granite-3.1-1b-a400m-instruct", {"shard": 2, "expert": 2}, None),
        ("HuggingFaceTB/SmolLM2-135M", {"shard": 2}, {"scheme": "lora"}),
    ],
)
def test_the_first_loss_is_that_of_plain_transformers(tmp_path, model, parallel, adapter):
    lines = (ROOT / "examples" / "calendar.jsonl").read_text().splitlines()[:4]
    rows = AutoTokenizer.from_pretrained(model)([row["prompt"] + row["completion"] for row in map(json.loads, lines)])
    write_rows(tmp_path / "train.jsonl", [{"input_ids": ids} for ids in rows["input_ids"]])
    spec = {
        "model": {"source": model},
        "cluster": {"devices_per_node": 2, "device": "cpu"},
        "parallel": parallel,
        "precision": "fp32",
        "adapter": adapter,
        "data": {"path": "train.jsonl"},
        "train": {"batch_size": 4, "steps": 2, "optimizer": {"name": "sgd", "lr": 0.01}},
        "output": "run",
    }
    (tmp_path / "job.json").write_text(json.dumps(spec))
    result = shardplan("run", tmp_path / "job.json", timeout=900)
    assert result.returncode == 0, result.stderr
    first, second = map(json.loads, (tmp_path / "run" / "metrics.jsonl").read_text().splitlines())
    plain = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        sums = [
            plain(ids, labels=ids).loss * (ids.numel() - 1)
            for ids in (torch.tensor([each]) for each in rows["input_ids"])
        ]
    assert first["loss"] == pytest.approx(sum(sums).item() / (first["tokens"] - 4), rel=1e-5)
    assert second["loss"] < first["loss"]


def test_nearly_every_architecture_compiles_and_verifies(tmp_path):
    result = torchrun(2, "-m", "tools.architectures", "--output", tmp_path / "table.md", timeout=3600)
    assert result.returncode == 0, result.stderr[-2000:]
    counts = re.search(
        r"Of (\d+) types that build, (\d+) compile. Verified: (\d+)", (tmp_path / "table.md").read_text()
    )
    build, compile_, verify = map(int, counts.groups())
    assert compile_ >= 0.95 * build
    assert verify >= 100
