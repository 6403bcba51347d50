"""`scripts/gpu` and the benchmark's harness, without a GPU."""

import os
import re
import sys
from pathlib import Path

import psutil
import pytest
import torch
from torch.nn.attention import varlen

from benchmarks.machine import listed_name
from benchmarks.parts import Part, Report
from tests.jobs import save_model
from tests.ranks import ROOT, run


@pytest.mark.parametrize(
    ("card", "capability", "memory_gib", "name"),
    [
        ("NVIDIA H100 80GB HBM3", "9.0", 79.18, "h100-80gb"),
        ("NVIDIA H100 NVL", "9.0", 93.1, "h100-94gb"),
        ("NVIDIA H200", "9.0", 139.8, "h200-141gb"),
        ("NVIDIA A100-SXM4-80GB", "8.0", 79.25, "a100-80gb"),
        ("NVIDIA L40S", "8.9", 44.4, "l40s-48gb"),
        ("NVIDIA GeForce RTX 4090", "8.9", 23.64, "rtx4090-24gb"),
        ("NVIDIA H100 80GB HBM3 MIG 3g.40gb", "9.0", 39.4, None),
        ("NVIDIA A30", "8.0", 23.5, None),
    ],
)
def test_a_card_is_named_by_the_table(card, capability, memory_gib, name):
    assert listed_name(card, capability, memory_gib) == name


def test_a_part_that_fails_or_hangs_loses_nothing_and_stops_no_other(tmp_path):
    report = Report("A report", tmp_path / "report.md", tmp_path)
    report.run(
        Part("hangs", ["sh", "-c", "sleep 60 & echo child $!; wait"], until=1),
        Part("fails", ["sh", "-c", "echo the cause >&2; exit 1"], until=60),
    )
    report.run(Part("late", ["true"], until=1), Part("works", ["echo", "a result"], until=60))
    assert [part.state for part in report.parts] == ["timed out", "failed", "not run", "passed"]
    text = (tmp_path / "report.md").read_text()
    assert "the cause" in text and "a result" in text
    child = int(re.search(r"child (\d+)", text)[1])
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


@pytest.mark.slow
def test_the_peers_stand_in_for_flash_attention_keeps_examples_apart(monkeypatch, tmp_path):
    from benchmarks.peer_batches import Collator
    from benchmarks.peer_model import load_model
    from benchmarks.peers import TORCH_VARLEN, peer_named
    from benchmarks.work import Work
    from tests.training.test_attention import LENGTHS, by_formula

    save_model(tmp_path, "llama")
    work = Work(str(tmp_path), ("all",), "unused", 2, 16, "bf16", {"device": "cpu", "devices_per_node": 1})
    peer = peer_named("Trainer, padding-free")
    rows = [{"input_ids": ids, "labels": ids} for ids in (list(range(3, 3 + length)) for length in LENGTHS)]
    plain = load_model(peer, work)
    monkeypatch.setattr(varlen, "varlen_attn", by_formula)
    monkeypatch.setattr("benchmarks.peer_model.packed_attention", lambda *_: TORCH_VARLEN)
    with torch.autocast("cpu", torch.bfloat16):
        expected = torch.cat([plain(torch.tensor([row["input_ids"]])).logits for row in rows], dim=1)
        found = load_model(peer, work)(**Collator(peer, max(LENGTHS))(rows)).logits
    assert (found - expected).norm() < 0.03 * expected.norm()


@pytest.mark.slow
def test_the_rehearsal_writes_a_whole_report(tmp_path):
    command = [ROOT / "scripts/gpu", "--rehearse", "--report", tmp_path / "report.md"]
    environment = Path(sys.prefix)
    result = run(command, 1300, VIRTUAL_ENV=str(environment), PATH=f"{environment / 'bin'}:{os.environ['PATH']}")
    report = (tmp_path / "report.md").read_text()
    assert result.returncode == 0, report + result.stderr
    for expected in ("| torch |", "PASSED tests/gpu", "Allocated, MiB", "device preflight took", "x** the best peer"):
        assert expected in report
