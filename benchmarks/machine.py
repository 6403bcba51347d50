"""What this machine is: its cluster in a spec, its faster precision and its matmul rate."""

import re
import sys
import time

import torch
import torch.distributed as dist

from benchmarks.measure import run, torchrun
from shardplan.compiler.devices import GPUS
from shardplan.schemas.base import GIB

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
# Rows, inner width and columns.
_SHAPES = {
    "cpu": ((256, 256, 256), (512, 512, 512), (1024, 1024, 1024), (2048, 2048, 2048), (2048, 512, 1536)),
    "cuda": ((4096, 4096, 4096), (8192, 8192, 8192), (8192, 4096, 14336)),
}
_SECONDS_FOR_A_SHAPE = 0.3


def listed_name(card: str, capability: str, memory_gib: float) -> str | None:
    """The row of the table of GPUs that describes this card, if there is one."""
    words = re.split(r"[ -]", card.lower())
    spellings = {"".join(words[start:stop]) for stop in range(len(words) + 1) for start in range(stop)}
    for name, listed in GPUS.items():
        is_same_card = name.partition("-")[0] in spellings and listed.compute_capability == capability
        if is_same_card and listed.memory_gib <= memory_gib < 1.1 * listed.memory_gib:
            return name
    return None


def cluster_of(device: str, ranks: int | None) -> dict:
    """`gpu` is the card that this machine has."""
    if device == "cpu":
        return {"device": device, "devices_per_node": ranks or 2}
    from shardplan.training.device_checks.card import capability_of

    count = {"devices_per_node": ranks or torch.cuda.device_count()}
    found, capability = torch.cuda.get_device_properties(0), capability_of(torch.device("cuda", 0))
    memory_gib = found.total_memory / GIB
    if device == "gpu" and (name := listed_name(found.name, capability, memory_gib)):
        return {"device": name, **count}
    return {"device": device, **count, "compute_capability": capability, "memory_gib": memory_gib}


def _rate(device: torch.device, precision: str, shape: tuple[int, int, int], transposed: bool = True) -> float:
    """The FLOP/s that this process keeps up on random matrices."""
    rows, inner, columns = shape
    options = {"device": device, "dtype": DTYPES[precision]}
    left, product = torch.randn(rows, inner, **options), torch.empty(rows, columns, **options)
    right = torch.randn(columns, inner, **options).T if transposed else torch.randn(inner, columns, **options)
    at_once = 1 if device.type == "cpu" else 20

    def multiply() -> None:
        for _ in range(at_once):
            torch.mm(left, right, out=product)
        product[0, 0].item()

    multiply()
    if dist.is_initialized():
        dist.barrier()
    started, count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - started) < _SECONDS_FOR_A_SHAPE:
        multiply()
        count += at_once
    return 2 * rows * inner * columns * count / seconds


def faster_precision(device_type: str) -> str:
    """fp32 on a device that only emulates bf16."""
    return max(DTYPES, key=lambda precision: _rate(torch.device(device_type), precision, _SHAPES[device_type][0]))


def matmul_rate(device_type: str, ranks: int, precision: str) -> float:
    """The FLOP/s of all ranks at once, at the shape that suits them best."""
    return float(run(*torchrun(ranks, "-m", __name__, device_type, precision)).split()[-1])


def _print_rate(device_type: str, precision: str) -> None:
    dist.init_process_group("gloo")
    device = torch.device(device_type, dist.get_rank())
    shapes = _SHAPES[device_type]
    rates = torch.tensor([_rate(device, precision, shape, layout) for shape in shapes for layout in (True, False)])
    dist.all_reduce(rates)
    if dist.get_rank() == 0:
        print(rates.max().item())
    dist.destroy_process_group()


if __name__ == "__main__":
    _print_rate(*sys.argv[1:])
