"""Uses the library in a fresh process, and prints the process-wide settings that this changed."""

import csv
import gc
import logging
import os
import signal
import sys
from pathlib import Path

import datasets
import diffusers
import huggingface_hub.utils
import peft  # noqa: F401 (what a library sets when it is imported is not shardplan's doing)
import torch
import torch._dynamo
import torch.distributed.checkpoint
import transformers


def settings():
    loggers = logging.root.manager.loggerDict.items()
    return {
        **{f"logger {name}": each.level for name, each in loggers if isinstance(each, logging.Logger) and each.level},
        **{f"variable {name}": value for name, value in os.environ.items() if not name.startswith("TORCHINDUCTOR")},
        "suppress_errors": torch._dynamo.config.suppress_errors,
        "dtype": torch.get_default_dtype(),
        "threads": torch.get_num_threads(),
        "matmul": torch.get_float32_matmul_precision(),
        "random": torch.get_rng_state().tolist(),
        "csv": csv.field_size_limit(),
        "gc": (gc.isenabled(), gc.get_threshold()),
        "signals": (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)),
        "transformers bars": transformers.utils.logging.is_progress_bar_enabled(),
        "diffusers bars": diffusers.utils.logging.is_progress_bar_enabled(),
        "datasets bars": datasets.are_progress_bars_disabled(),
        "hub bars": huggingface_hub.utils.are_progress_bars_disabled(),
    }


def use_the_library(folder):
    import shardplan
    from shardplan.training.preparation import prepare_data
    from tests.adapters.pipelines import write_unet_config
    from tests.jobs import LORA, spec_for, write_config

    write_unet_config(folder / "unet")
    shardplan.compile_spec(spec_for(source="unet", adapter={"scheme": "sdlora"}), folder).unwrap()

    write_config(folder / "model", "llama")
    for each in ("data", "tokens"):
        (folder / each).mkdir()
    (folder / "data/train.csv").write_text('input_ids\n"[4, 5, 6]"\n')
    spec = spec_for(init="random", adapter=LORA, data={"path": "data"}, train={"compile": True}, output="out")
    (folder / "job.json").write_text(spec.model_dump_json(exclude_unset=True))
    excepthook = sys.excepthook
    plan = shardplan.check_file(folder / "job.json", deep=True).unwrap()
    assert sys.excepthook is excepthook  # torch replaces it later, when a real process group opens
    prepare_data(plan, folder, folder / "tokens")

    sharded = shardplan.apply_plan(plan, folder)
    with torch.compiler.set_stance("default", force_backend="eager"), sharded.micro_batch():
        sharded.module(torch.tensor([[4, 5, 6]]), use_cache=False).logits.sum().backward()
    sharded.step()
    shardplan.save_checkpoint(sharded, folder / "checkpoints", 1)
    shardplan.export_model(sharded, folder / "export", folder)


if __name__ == "__main__":
    before = settings()
    use_the_library(Path(sys.argv[1]))
    after = settings()
    print("changed:", sorted(name for name in before | after if before.get(name) != after.get(name)))
