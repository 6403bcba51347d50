"""One rank of the transformers Trainer, as `benchmarks.training` starts it. It writes metrics as shardplan does."""

import json
import os
import sys
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch.distributed.tensor import DTensor
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    DataCollatorWithFlattening,
    DistributedConfig,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)


class StepTimes(TrainerCallback):
    def __init__(self, rows, batch_size, file):
        self.rows, self.batch_size, self.file = rows, batch_size, file

    def on_train_begin(self, *_, **__):
        self.started = time.perf_counter()

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            self.record(state.global_step - 1, float(logs["loss"]))

    def batch(self, step):
        return self.rows[step * self.batch_size :][: self.batch_size]

    def record(self, step, loss):
        tokens, now = sum(len(row["input_ids"]) for row in self.batch(step)), time.perf_counter()
        if os.environ["RANK"] == "0":
            with self.file.open("a") as file:
                print(json.dumps({"loss": loss, "tokens": tokens, "seconds": now - self.started}), file=file)
        self.started = now


def train_without_the_trainer(network, collator, times, steps):
    """The Trainer refuses tensor parallelism on a CPU, and torch cannot clip these gradients, so nothing does."""
    groups = (
        [each for each in network.parameters() if isinstance(each, DTensor) == is_cut] for is_cut in (True, False)
    )
    optimizer = torch.optim.AdamW([{"params": group} for group in groups], 1e-4, weight_decay=0, fused=True)
    times.on_train_begin()
    for step in range(steps):
        batch = {key: value.to(network.device) for key, value in collator(times.batch(step)).items()}
        with torch.autocast(network.device.type, torch.bfloat16):
            loss = network.train()(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        times.record(step, loss.item())


def main(model, targets, batch_size, steps, device, peer, data, output):
    ranks, is_tuned = int(os.environ["WORLD_SIZE"]), peer != "default"
    layouts = {
        "tuned-fsdp": {"fsdp_size": ranks},
        "tuned-tensor": {"tp_size": ranks},
        "tuned-expert": {"fsdp_size": ranks, "ep_size": ranks},
    }
    # As in shardplan's bf16: trained weights in fp32, frozen ones in bf16.
    options = {"dtype": torch.bfloat16 if targets else torch.float32}
    if peer in layouts:
        options["distributed_config"] = DistributedConfig(**layouts[peer], fsdp_mixed_precision=peer != "tuned-tensor")
    network = AutoModelForCausalLM.from_pretrained(model, **options)
    network.config.use_cache = False
    if targets:
        modules = "all-linear" if targets == ["all"] else targets
        network = get_peft_model(
            network, LoraConfig(r=16, lora_alpha=16, target_modules=modules, task_type="CAUSAL_LM")
        )
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    rows = [json.loads(line) for line in Path(data).read_text().splitlines()]
    collator = DataCollatorWithFlattening() if is_tuned else DataCollatorForSeq2Seq(tokenizer)
    times = StepTimes(rows, batch_size, Path(output, "metrics.jsonl"))
    if peer == "tuned-tensor":
        train_without_the_trainer(network, collator, times, steps)
    else:
        arguments = TrainingArguments(
            output,
            per_device_train_batch_size=batch_size // ranks,
            max_steps=steps,
            learning_rate=1e-4,
            lr_scheduler_type="constant",
            bf16=True,
            use_cpu=device == "cpu",
            train_sampling_strategy="sequential",
            logging_steps=1,
            save_strategy="no",
            **({"optim": "adamw_torch_fused", "ddp_find_unused_parameters": False} if is_tuned else {}),
        )
        Trainer(network, arguments, data_collator=collator, train_dataset=rows, callbacks=[times]).train()
    if device != "cpu":
        print(f"highest peak memory of any rank: {torch.cuda.max_memory_allocated() / 2**30:.2f} GiB of tensors")


if __name__ == "__main__":
    main(**json.loads(Path(sys.argv[1]).read_text()))
