"""One rank of TRL's DPOTrainer, on the job of a shardplan spec, as `benchmarks.preference` starts it."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from datasets import Dataset
from peft import LoraConfig
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.modeling_layers import GradientCheckpointingLayer
from trl import DPOConfig, DPOTrainer

from shardplan.runtime.cpu.malloc import keep_freed_memory


def _config(options: list[str], spec: dict, output: Path) -> DPOConfig:
    at_once, train = int(options[0].split()[0]), spec["train"]
    return DPOConfig(
        output_dir=str(output),
        beta=spec["objective"]["beta"],
        max_length=spec["data"]["max_length"],
        per_device_train_batch_size=at_once,
        gradient_accumulation_steps=train["batch_size"] // spec["cluster"]["devices_per_node"] // at_once,
        precompute_ref_log_probs="precomputed" in options,
        num_train_epochs=1,
        learning_rate=train["optimizer"]["lr"],
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        bf16=spec["precision"] == "bf16",
        use_cpu=True,
        gradient_checkpointing=False,
        train_sampling_strategy="sequential",
        ddp_find_unused_parameters=False,
        ddp_broadcast_buffers=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )


def main(name: str, spec: dict, output: Path) -> None:
    options, source, adapter = [each.strip() for each in name.split(",")], spec["model"]["source"], spec["adapter"]
    # As in shardplan's bf16: trained weights in fp32, frozen ones in bf16.
    dtype = torch.bfloat16 if adapter and spec["precision"] == "bf16" else torch.float32
    rank = adapter and adapter["rank"]
    trainer = DPOTrainer(
        AutoModelForCausalLM.from_pretrained(source, dtype=dtype),
        args=_config(options, spec, output),
        train_dataset=Dataset.from_json(spec["data"]["path"], cache_dir=str(output / "cache")),
        processing_class=AutoTokenizer.from_pretrained(source),
        peft_config=adapter and LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    for module in trainer.model.modules():
        if isinstance(module, BaseTunerLayer):
            # peft would copy each input to fp32, only for autocast to copy it back.
            module.cast_input_dtype_enabled = False
        if isinstance(module, GradientCheckpointingLayer) and "compiled" in options:
            module.forward = torch.compile(module.forward, dynamic=True)
    trainer.train()
    trainer.save_model(str(output / "model"))
    if trainer.is_world_process_zero():
        steps = (each for each in trainer.state.log_history if "loss" in each)
        (output / "metrics.jsonl").write_text(
            "".join(json.dumps({"loss": float(each["loss"])}) + "\n" for each in steps)
        )
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    if "kept memory" in sys.argv[1]:
        keep_freed_memory()
    main(sys.argv[1], json.loads(Path(sys.argv[2]).read_text()), Path(sys.argv[3]))
