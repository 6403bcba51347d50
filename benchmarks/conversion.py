"""How long the ranks take to dequantise, to quantise and to merge a Llama with 134M random weights in its blocks.

torchrun --standalone --nproc-per-node 2 -m benchmarks.conversion
"""

import json
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.measure import header, row
from shardplan import Spec, apply_plan, compile_spec, export_model
from shardplan.runtime.parallel.control import largest, on_first_rank

_CONFIG = {
    "vocab_size": 1024,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
}
_BLOCK = 128
_REPEATS = 3


def _write_models(folder: Path) -> None:
    config = LlamaConfig(**_CONFIG, architectures=["LlamaForCausalLM"])
    with torch.device("meta"):
        shapes = {name: each.shape for name, each in LlamaForCausalLM(config).named_parameters()}
    bf16 = {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}
    fp8 = dict(bf16)
    for name in (name for name in bf16 if "_proj" in name):
        fp8[name] = bf16[name].to(torch.float8_e4m3fn)
        fp8[f"{name}_scale_inv"] = torch.rand([size // _BLOCK for size in shapes[name]])
    quantized = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [_BLOCK, _BLOCK]}}
    for name, tensors, changes in (("bf16", bf16, {}), ("fp8", fp8, quantized)):
        (folder / name).mkdir()
        save_file(tensors, folder / name / "model.safetensors")
        (folder / name / "config.json").write_text(json.dumps(config.to_dict() | changes))


def _measure(name: str, work: Callable[[], object]) -> None:
    runs = []
    for _ in range(_REPEATS):
        dist.barrier()
        started, cpu_started = time.perf_counter(), time.process_time()
        work()
        busiest = largest(round(1000 * (time.process_time() - cpu_started))) / 1000
        runs.append((time.perf_counter() - started, busiest))
    if dist.get_rank() == 0:
        row(name, *(f"{statistics.median(each):.2f}" for each in zip(*runs, strict=True)))


def main() -> None:
    dist.init_process_group("gloo")
    ranks = dist.get_world_size()
    with ExitStack() as stack:
        folder = Path(on_first_rank(lambda: stack.enter_context(TemporaryDirectory())))
        on_first_rank(partial(_write_models, folder))

        def loader(source: str, scheme: str) -> Callable[[], object]:
            job = {
                "model": {"source": str(folder / source)},
                "cluster": {"device": "cpu", "devices_per_node": ranks},
                "parallel": {"shard": ranks},
                "precision": "bf16",
                "adapter": {"scheme": scheme, "merge": True},
            }
            return partial(apply_plan, on_first_rank(lambda: compile_spec(Spec.model_validate(job)).unwrap()))

        if dist.get_rank() == 0:
            header(f"Work, shard {ranks}", "Seconds", "CPU seconds of the busiest rank")
        _measure("Load bf16 weights", loader("bf16", "lora"))
        _measure("Load FP8 weights", loader("fp8", "lora"))
        _measure("Load bf16 weights for QLoRA", loader("bf16", "qlora"))
        _measure("Export with LoRA merged", partial(export_model, loader("bf16", "lora")(), folder / "export"))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
