"""An encoder-decoder in a loop of its own: T5 learns the prompts and completions of calendar.jsonl.

    torchrun --standalone --nproc-per-node 2 examples/own_t5.py

Each rank reads only its own part of the pretrained weights.
"""

import argparse
import json
import os
import random
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoTokenizer

import shardplan

ROWS = [json.loads(line) for line in Path(__file__).with_name("calendar.jsonl").read_text().splitlines()]


def main(model: str, output: Path, steps: int) -> None:
    config, tokenizer = AutoConfig.from_pretrained(model), AutoTokenizer.from_pretrained(model)
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    spec = {
        "model": {"source": model},
        "cluster": {"device": "cpu", "devices_per_node": ranks},
        "parallel": {"shard": ranks},
        "precision": "fp32",
        "train": {"batch_size": 8, "steps": steps, "optimizer": {"lr": 3e-4}, "schedule": {"name": "linear"}},
    }

    def build() -> torch.nn.Module:
        return AutoModelForSeq2SeqLM.from_config(config)

    plan = shardplan.compile_module(build, spec).unwrap()
    sharded = shardplan.apply_plan(plan, module=build)

    for step in range(1, steps + 1):
        sharded.begin_step(step)
        batch = random.Random(step).sample(ROWS, plan.training.batch_size)
        mine = batch[sharded.share(len(batch))]
        prompts, completions = [row["prompt"] for row in mine], [row["completion"] for row in mine]
        inputs = tokenizer(prompts, text_target=completions, padding=True, return_tensors="pt").to(sharded.ranks.device)
        labels = inputs.pop("labels")
        decoder_inputs = sharded.module.prepare_decoder_input_ids_from_labels(labels)
        labels[labels == tokenizer.pad_token_id] = -100
        # Ranks have different numbers of labels, so each divides its sum by the count over all of them.
        label_count = sharded.total((labels != -100).sum())
        with sharded.micro_batch():
            logits = sharded.module(**inputs, decoder_input_ids=decoder_inputs, use_cache=False).logits
            loss = cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum") / label_count
            loss.backward()
        norm, mean_loss = sharded.step(), sharded.total(loss)
        if sharded.ranks.rank == 0:
            print(f"step {step}  loss {mean_loss:.4f}  grad_norm {norm:.3f}")

    shardplan.export_model(sharded, output / "model")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--output", type=Path, default=Path("runs/t5"))
    parser.add_argument("--steps", type=int, default=10)
    main(**vars(parser.parse_args()))
