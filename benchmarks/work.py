"""The work that every contender of a job is given, and the arithmetic that it needs."""

import json
from dataclasses import dataclass
from pathlib import Path

from transformers import AutoConfig

from benchmarks.examples import Row, label_count
from benchmarks.measure import source_of
from shardplan.schemas.plan import Plan

LORA_RANK = 16
LEARNING_RATE = 1e-4
LORA_PLUS_RATIO = 16


@dataclass(frozen=True)
class Work:
    model: str
    lora_targets: tuple[str, ...] | None
    data: str
    batch_size: int
    max_length: int
    precision: str
    cluster: dict

    @property
    def ranks(self) -> int:
        return self.cluster["devices_per_node"]

    @property
    def device_type(self) -> str:
        return "cpu" if self.cluster["device"] == "cpu" else "cuda"

    def steps(self) -> list[list[Row]]:
        rows = [json.loads(line) for line in Path(self.data).read_text().splitlines()]
        return [rows[start : start + self.batch_size] for start in range(0, len(rows), self.batch_size)]

    def spec(self, parallel: dict | str = "auto", **train: object) -> dict:
        return {
            "model": {"source": source_of(self.model)},
            "cluster": self.cluster,
            "parallel": parallel,
            "precision": self.precision,
            "adapter": self.lora_targets and {"scheme": "lora", "rank": LORA_RANK, "targets": self.lora_targets},
            "data": {"path": self.data, "max_length": self.max_length, "shuffle": False},
            "train": {"batch_size": self.batch_size, "steps": len(self.steps()), "optimizer": {"lr": LEARNING_RATE}}
            | train,
        }


def flops_per_token(work: Work, plan: Plan, rows: list[Row]) -> tuple[float, float]:
    """What the rows need, and the usual count, which adds masked attention and the head at unlabelled positions."""
    lengths = [len(row["input_ids"]) for row in rows]
    tokens, config = sum(lengths), AutoConfig.from_pretrained(work.model).get_text_config()
    attention = plan.speed.attention_flops * sum(length**2 for length in lengths) / tokens
    head = (4 if work.lora_targets else 6) * config.vocab_size * config.hidden_size
    unlabelled_share = 1 - sum(map(label_count, rows)) / tokens
    usual = plan.speed.token_flops + attention
    return usual - attention / 2 - head * unlabelled_share, usual
