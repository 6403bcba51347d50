"""A run's measured peak memory, compared with the plan's prediction."""

import resource
import sys

import torch
import torch.distributed as dist

from shardplan.schemas.base import GIB
from shardplan.schemas.plan import Plan


def peak_so_far(device: torch.device) -> int:
    """The peak in bytes: of tensors on a GPU, or of the whole process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def describe_peak(plan: Plan, device: torch.device, before_model: int) -> str:
    """A collective."""
    baseline = before_model if device.type == "cpu" else 0
    highest = torch.tensor(peak_so_far(device) - baseline, device=device)
    dist.all_reduce(highest, dist.ReduceOp.MAX)
    what = "of tensors" if device.type == "cuda" else "more resident memory than before the model"
    return (
        f"highest peak memory of any rank: {highest.item() / GIB:.2f} GiB {what}; "
        f"predicted: {plan.memory.peak_bytes / GIB:.2f} GiB of tensors, if all examples have max_length"
    )
