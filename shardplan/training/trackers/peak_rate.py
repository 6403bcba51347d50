"""The most arithmetic that a job's devices can do in a second."""

import time
from functools import cache

import torch
import torch.distributed as dist

from shardplan.runtime.parallel.control import side_group
from shardplan.runtime.tensors import TORCH_DTYPES
from shardplan.schemas.plan import Plan

_SIDES = {"cpu": (256, 512, 1024), "cuda": (1024, 4096)}
_SECONDS_FOR_A_SIDE = 0.05
# A launch and the wait for its end take a GPU nearly as long as one matmul.
_MATMULS_AT_ONCE = {"cpu": 1, "cuda": 8}


def _timed(matrix: torch.Tensor, product: torch.Tensor) -> float:
    """The seconds of one matmul."""
    count = _MATMULS_AT_ONCE[matrix.device.type]
    started = time.perf_counter()
    for _ in range(count):
        torch.mm(matrix, matrix.T, out=product)
    if matrix.is_cuda:
        torch.cuda.synchronize(matrix.device)
    return (time.perf_counter() - started) / count


@cache
def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """The best FLOP/s of a few square matmuls. It takes a fraction of a second, and leaves the global RNG alone."""
    generator = torch.Generator(device)
    best = 0.0
    for side in _SIDES[device.type]:
        matrix = torch.randn(side, side, generator=generator, device=device, dtype=dtype)
        product = torch.empty_like(matrix)
        fastest = _timed(matrix, product)  # the first call also picks a kernel
        deadline = time.perf_counter() + _SECONDS_FOR_A_SIDE
        while time.perf_counter() < deadline:
            fastest = min(fastest, _timed(matrix, product))
        best = max(best, 2 * side**3 / fastest)
        if fastest > _SECONDS_FOR_A_SIDE / 4:  # the next size would take too long
            break
    return best


def peak_rate(plan: Plan, device: torch.device) -> float:
    """A collective: the FLOP/s of all devices together, from the table of devices or else measured."""
    if plan.speed.peak_flops:
        return plan.speed.peak_flops * plan.cluster.devices
    # Ranks may share cores, so they are timed together, as they train.
    dist.barrier(side_group())
    rate = torch.tensor(matmul_rate(device, TORCH_DTYPES[plan.dtypes.compute]), dtype=torch.float64)
    dist.all_reduce(rate, group=side_group())
    return rate.item()
