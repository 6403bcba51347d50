"""mlp_head: rows with a label."""

import json

import pytest
import torch
import torch.distributed as dist

from shardplan import check_file, load_adapted
from shardplan.training.loop import train
from tests.adapters.models import HEAD, lora
from tests.jobs import id_rows, plan_for, share_model, spec_for, write_config, write_rows


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("outputs", "labels"), [(3, [0, 1, 2, 1, "2", 0]), (1, [0.5, -1, True, 0, "1.5", 0])])
def test_a_run_learns_the_labels(tmp_path, outputs, labels):
    share_model(tmp_path / "model", "llama")
    rows = [row | {"stars": label} for row, label in zip(id_rows(6), labels, strict=True)]
    if dist.get_rank() == 0:
        write_rows(tmp_path / "rows.jsonl", rows)
    dist.barrier()
    sections = {
        "adapter": [HEAD | {"out_features": outputs}, lora()],
        "data": {"path": "rows.jsonl", "columns": {"label": "stars"}, "eval": {"path": "rows.jsonl"}},
        "train": {"batch_size": 6, "steps": 12, "optimizer": {"lr": 0.01}},
    }
    train(plan_for(tmp_path, {"shard": 2}, output="out", **sections), tmp_path)
    first, *_, last = map(json.loads, (tmp_path / "out/metrics.jsonl").read_text().splitlines())
    assert last["eval_loss"] < first["loss"] / 2
    model, wanted = load_adapted(tmp_path / "out/model"), torch.tensor([float(label) for label in labels])
    scores = torch.stack([model(torch.tensor([row["input_ids"]])).logits[0, -1] for row in rows])
    losses = -scores.log_softmax(1)[range(6), wanted.long()] if outputs > 1 else (scores[:, 0] - wanted) ** 2
    assert losses.mean().item() == pytest.approx(last["eval_loss"], rel=1e-3)


@pytest.mark.parametrize(
    ("label", "problem"),
    [(None, "has no label"), (3, "from 0 to 2, not 3"), (0.5, "not 0.5"), ("good", "not 'good'"), ([1], "not [1]")],
)
def test_check_finds_a_bad_label(tmp_path, label, problem):
    write_config(tmp_path / "model", "llama")
    write_rows(tmp_path / "rows.jsonl", [{"text": "a", "label": 0}, {"text": "b", "label": label}])
    spec = spec_for(init="random", adapter=HEAD, data={"path": "rows.jsonl"})
    (tmp_path / "job.json").write_text(spec.model_dump_json(exclude_unset=True))
    (found,) = check_file(tmp_path / "job.json").diagnostics
    assert "line 2" in found.message and problem in found.message
