"""One rank of the transformers Trainer, as `benchmarks.training` starts it. It writes metrics as shardplan does."""

import json
import os
import sys
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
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

    def on_train_begin(self, args, state, control, **_):
        self.started = time.perf_counter()

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs and state.is_world_process_zero:
            rows = self.rows[(state.global_step - 1) * self.batch_size :][: self.batch_size]
            tokens, now = sum(len(row["input_ids"]) for row in rows), time.perf_counter()
            with self.file.open("a") as file:
                print(
                    json.dumps({"loss": float(logs["loss"]), "tokens": tokens, "seconds": now - self.started}),
                    file=file,
                )
            self.started = now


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
    tuning = {"optim": "adamw_torch_fused", "ddp_find_unused_parameters": False} if is_tuned else {}
    arguments = TrainingArguments(
        output,
        per_device_train_batch_size=batch_size if peer == "tuned-tensor" else batch_size // ranks,
        max_steps=steps,
        learning_rate=1e-4,
        lr_scheduler_type="constant",
        bf16=True,
        use_cpu=device == "cpu",
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        **tuning,
    )
    collator = DataCollatorWithFlattening() if is_tuned else DataCollatorForSeq2Seq(tokenizer)
    times = StepTimes(rows, batch_size, Path(output, "metrics.jsonl"))
    Trainer(network, arguments, data_collator=collator, train_dataset=rows, callbacks=[times]).train()
    if device != "cpu":
        print(f"peak on the fullest rank: {torch.cuda.max_memory_allocated() / 2**30:.2f} GiB of tensors")


if __name__ == "__main__":
    main(**json.loads(Path(sys.argv[1]).read_text()))
