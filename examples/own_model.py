"""A model that is not from transformers, in a loop of its own. It learns to sort digits.

    torchrun --standalone --nproc-per-node 2 examples/own_model.py

Run it again, on any number of processes, and it resumes.
"""

import argparse
import os
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy

import shardplan

DIGITS, LENGTH, WIDTH = 10, 8, 64


class Sorter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.digits = nn.Embedding(DIGITS, WIDTH)
        self.places = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, nhead=4, dim_feedforward=128, dropout=0.0, batch_first=True)
            for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, DIGITS)

    def forward(self, digits: torch.Tensor) -> torch.Tensor:
        hidden = self.digits(digits) + self.places
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(hidden)


def main(output: Path, steps: int) -> None:
    spec = {
        "cluster": {"device": "cpu", "devices_per_node": int(os.environ.get("WORLD_SIZE", 1))},
        "parallel": {"shard": int(os.environ.get("WORLD_SIZE", 1))},
        "precision": "fp32",
        "train": {"batch_size": 64, "steps": steps, "optimizer": {"lr": 3e-3}},
    }
    plan = shardplan.compile_module(Sorter, spec).unwrap()
    sharded = shardplan.apply_plan(plan, module=Sorter)
    done = shardplan.load_checkpoint(sharded, output / "checkpoints").step

    for step in range(done + 1, steps + 1):
        sharded.begin_step(step)
        # Every rank samples the same batch, and takes its share of it.
        batch = torch.randint(DIGITS, (plan.training.batch_size, LENGTH), generator=torch.Generator().manual_seed(step))
        digits = batch[sharded.share(len(batch))].to(sharded.ranks.device)
        with sharded.micro_batch():
            logits = sharded.module(digits)
            loss = cross_entropy(logits.flatten(0, 1), digits.sort().values.flatten(), reduction="sum") / batch.numel()
            loss.backward()
        norm, mean_loss = sharded.step(), sharded.total(loss)
        if step % 20 == 0 or step == steps:
            shardplan.save_checkpoint(sharded, output / "checkpoints", step)
            if sharded.ranks.rank == 0:
                print(f"step {step}  loss {mean_loss:.4f}  grad_norm {norm:.3f}")

    shardplan.export_model(sharded, output / "model")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/sorter"))
    parser.add_argument("--steps", type=int, default=100)
    main(**vars(parser.parse_args()))
