"""One rank of a peer, as `benchmarks.contenders` starts it. It writes metrics as shardplan does."""

import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from transformers import Trainer, TrainerCallback, TrainingArguments

from benchmarks.examples import label_count
from benchmarks.peer_batches import Collator, balanced, padding_tokenizer
from benchmarks.peer_model import load_model
from benchmarks.peer_savings import own_optimizer, saving_arguments
from benchmarks.peers import Peer, peer_named
from benchmarks.work import LEARNING_RATE, Work
from shardplan.runtime.cpu.malloc import keep_freed_memory
from shardplan.training.trackers.peak import peak_so_far


class StepTimes(TrainerCallback):
    def __init__(self, file: Path, device_type: str) -> None:
        self.file, self.device = file, torch.device(device_type)

    def on_train_begin(self, *_, **__) -> None:
        self.started = time.perf_counter()

    def on_log(self, args, state, control, logs, **_) -> None:
        if "loss" in logs:
            self.record(float(logs["loss"]))

    def record(self, loss: float) -> None:
        seconds = time.perf_counter() - self.started
        peak = torch.tensor(peak_so_far(self.device), device=self.device)
        if dist.is_initialized():
            dist.all_reduce(peak, dist.ReduceOp.MAX)
        if not dist.is_initialized() or dist.get_rank() == 0:
            with self.file.open("a") as file:
                print(json.dumps({"loss": loss, "seconds": seconds, "peak_memory_bytes": peak.item()}), file=file)
        self.started = time.perf_counter()


def _passes(peer: Peer, examples: int) -> int:
    """For a rank with this many examples in a step."""
    most = examples if peer.batching == "single" else peer.passes
    return max(count for count in range(1, most + 1) if examples % count == 0)


def _train_without_the_trainer(model, peer: Peer, work: Work, collate: Collator, times: StepTimes) -> None:
    """The Trainer refuses tensor parallelism on a CPU, and torch cannot clip these gradients, so nothing does."""
    groups = ([each for each in model.parameters() if isinstance(each, DTensor) == split] for split in (True, False))
    optimizer = torch.optim.AdamW([{"params": group} for group in groups], LEARNING_RATE, weight_decay=0, fused=True)
    passes = _passes(peer, work.batch_size)
    model.train()
    times.on_train_begin()
    for step in work.steps():
        total, labels = 0, sum(map(label_count, step))
        for index in range(passes):
            batch = collate(step[index::passes])
            batch = {key: each.to(model.device) if torch.is_tensor(each) else each for key, each in batch.items()}
            with torch.autocast(work.device_type, torch.bfloat16, enabled=work.precision == "bf16"):
                loss = model(**batch, num_items_in_batch=labels).loss
            loss.backward()
            total += loss.detach()
        optimizer.step()
        optimizer.zero_grad()
        times.record(total.item())


def _arguments(peer: Peer, work: Work, passes: int) -> dict:
    only_the_loss = dict.fromkeys(("rope", "rms_norm", "swiglu"), False)
    return {
        "per_device_train_batch_size": work.batch_size // work.ranks // passes,
        "gradient_accumulation_steps": passes,
        "max_steps": len(work.steps()),
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "bf16": work.precision == "bf16",
        "use_cpu": work.device_type == "cpu",
        "train_sampling_strategy": "batch_rebalance" if peer.batching == "grouped" else "sequential",
        "torch_compile": peer.compiled == "model",
        "use_liger_kernel": peer.liger is not None,
        "liger_kernel_config": only_the_loss if peer.liger == "loss" else None,
        "ddp_find_unused_parameters": False,
        "ddp_broadcast_buffers": False,
        "remove_unused_columns": False,
        "logging_steps": 1,
        "logging_nan_inf_filter": False,  # it waits for the device in each pass
        "disable_tqdm": True,
        "save_strategy": "no",
        "report_to": "none",
    } | saving_arguments(peer)


def _in_order(trainer_class: type[Trainer]) -> type[Trainer]:
    class InOrder(trainer_class):
        def _get_train_sampler(self, *arguments):
            sampler = super()._get_train_sampler(*arguments)
            sampler.shuffle = False  # `batch_rebalance` has no setting for it
            return sampler

    return InOrder


def _trainer(model, peer: Peer, work: Work, collate: Collator, times: StepTimes) -> Trainer:
    passes = _passes(peer, work.batch_size // work.ranks)
    rows = [row for step in work.steps() for row in balanced(step, work.ranks, passes)]
    arguments = _arguments(peer, work, passes) | {"output_dir": str(times.file.parent)}
    shared = {"data_collator": collate, "callbacks": [times], "optimizers": (own_optimizer(peer, model), None)}
    if not peer.trl:
        return _in_order(Trainer)(model, TrainingArguments(**arguments), train_dataset=rows, **shared)
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    config = SFTConfig(**arguments, dataset_kwargs={"skip_prepare_dataset": True}, router_aux_loss_coef=0.0)
    data = {"train_dataset": Dataset.from_list(rows), "processing_class": padding_tokenizer()}
    return _in_order(SFTTrainer)(model, config, **data, **shared)


def main(name: str, work_file: Path) -> None:
    peer, work = peer_named(name), Work(**json.loads(work_file.read_text()))
    model, collate = load_model(peer, work), Collator(peer, work.max_length)
    times = StepTimes(work_file.with_name("metrics.jsonl"), work.device_type)
    if peer.keeps_memory:
        keep_freed_memory()
    if peer.layout == "tensor":
        _train_without_the_trainer(model, peer, work, collate, times)
    else:
        _trainer(model, peer, work, collate, times).train()
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
