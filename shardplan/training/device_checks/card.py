"""Holds this rank's real GPU against the plan."""

import torch

from shardplan.schemas import codes
from shardplan.schemas.base import GIB
from shardplan.schemas.diagnostic import ShardplanError, in_brief
from shardplan.schemas.gpus import GpuFeatures
from shardplan.schemas.plan import Plan


def capability_of(device: torch.device) -> str:
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return str(properties.gcnArchName).partition(":")[0]
    return f"{properties.major}.{properties.minor}"


def _wrong(message: str, hint: str) -> ShardplanError:
    return ShardplanError(codes.WRONG_DEVICE.at("cluster.device", message, hint))


def _least_bytes(plan: Plan) -> int:
    """Without activations, if those are only a guess."""
    memory = plan.memory
    if memory.traced:
        return memory.needed_bytes - memory.headroom_bytes
    return memory.parameter_bytes + memory.gradient_bytes + memory.optimizer_bytes


def require_card(plan: Plan, device: torch.device, rank: int) -> str | None:
    """Raises if the job cannot run on the card. Otherwise returns how the card differs from the plan's, if it does."""
    capability, planned = capability_of(device), plan.cluster
    card = f"rank {rank}'s {torch.cuda.get_device_properties(device).name}"
    if not GpuFeatures.of(capability).has(plan.dtypes.matmul):
        message = f"{card}, of compute capability {capability}, has no {plan.precision}"
        raise _wrong(message, "name this card as cluster.device, and `shardplan check` will say what works on it")
    try:
        torch.ones(8, 8, device=device).square().sum().item()
    except RuntimeError as error:
        hint = f"install a build of torch that suits the driver and compute capability {capability}"
        raise _wrong(f"torch cannot compute on {card}: {in_brief(error)}", hint) from None

    free, total = torch.cuda.mem_get_info(device)
    needed = plan.memory.needed_bytes if plan.memory.traced else _least_bytes(plan)
    if total < needed:
        message = f"the plan needs {needed / GIB:.1f} GiB a device, and {card} has {total / GIB:.1f}"
        raise _wrong(message, f"set cluster.memory_gib: {total * 10 // GIB / 10}, and compile again")
    if free < _least_bytes(plan):
        message = f"the plan's tensors take {_least_bytes(plan) / GIB:.1f} GiB, and {card} has {free / GIB:.1f} free"
        raise _wrong(message, "end the other processes on it, or lower cluster.memory_gib and compile again")
    if planned.compute_capability not in (None, capability):
        return f"{card} has compute capability {capability}, and the plan is for {planned.compute_capability}"
    return None


def usable_bytes(plan: Plan, device: torch.device) -> int:
    limits = [plan.cluster.memory_bytes, torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else None]
    return min((each for each in limits if each is not None), default=2**63)
