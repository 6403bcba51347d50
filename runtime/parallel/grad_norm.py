"""The gradient norm over any mix of meshes, with each element counted once."""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from shardplan.runtime.compat.torch import foreach_multiply, foreach_norm, local

# CPU kernels convert a whole tensor before reducing it, and sum long ones inaccurately. Pieces this size stay in cache.
_PIECE = 2**17


def _copies(gradient: torch.Tensor, holders: int) -> int:
    """How many of the ranks that hold the gradient have each of its elements. A plain tensor is whole on all."""
    if not isinstance(gradient, DTensor):
        return holders
    if any(placement.is_partial() for placement in gradient.placements):
        raise ValueError("a gradient is still a partial sum; reduce it before taking the norm")
    axes = zip(gradient.device_mesh.shape, gradient.placements, strict=True)
    return holders // math.prod(size for size, placement in axes if not placement.is_replicate())


def _norms(parts: list[torch.Tensor], norm_type: float, foreach: bool) -> torch.Tensor:
    """Partial norms of tensors that share a device and dtype, accumulated in fp32 or better."""
    overflows_fp32 = 2 < norm_type < math.inf
    dtype = torch.promote_types(parts[0].dtype, torch.float64 if overflows_fp32 else torch.float32)
    if parts[0].device.type == "cpu" or overflows_fp32:
        parts = [piece for part in parts for piece in part.reshape(-1).split(_PIECE)]
    if foreach:
        return torch.stack(list(foreach_norm(parts, norm_type, dtype))).double()
    return torch.stack([torch.linalg.vector_norm(part, norm_type, dtype=dtype) for part in parts]).double()


def clip_grad_norm(
    parameters: nn.Module | torch.Tensor | Iterable[torch.Tensor],
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> torch.Tensor:
    """Scales all gradients by one coefficient, so that their norm is at most `max_norm`. Returns the norm before.

    Every rank must call it, and gets the same result from one collective. `max_norm` 0 only measures.
    A non-finite norm is returned as inf and leaves the gradients as they are.
    """
    if isinstance(parameters, nn.Module):
        parameters = parameters.parameters()
    tensors = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    world_size = dist.get_world_size() if dist.is_initialized() else 1
    # The mesh's device even where gradients are offloaded, since the collective may work on no other.
    devices = (each.device_mesh.device_type if isinstance(each, DTensor) else each.device for each in tensors)
    held = [(tensor, world_size) for tensor in tensors]
    return clip_held_gradients(held, next(devices, "cpu"), max_norm, norm_type, error_if_nonfinite, foreach)


@torch.no_grad()
def clip_held_gradients(
    held: Iterable[tuple[torch.Tensor, int]],
    device: torch.device | str,
    max_norm: float,
    norm_type: float | str,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> torch.Tensor:
    """As `clip_grad_norm`. Each parameter comes with how many ranks have any part of it: in a pipeline, not all."""
    order = float(norm_type)
    if not (order > 0 and max_norm >= 0):
        raise ValueError(f"norm_type must be above 0 and max_norm at least 0, not {norm_type} and {max_norm}")
    groups: dict[tuple[torch.device, torch.dtype, int], list[torch.Tensor]] = defaultdict(list)
    for tensor, holders in held:
        if tensor.grad is not None and (part := local(tensor.grad)).numel():
            groups[part.device, part.dtype, _copies(tensor.grad, holders)].append(part)

    total = torch.zeros((), dtype=torch.float64, device=device)
    for (_, _, copies), parts in groups.items():
        norms = _norms(parts, order, foreach is not False).to(total.device)
        total = torch.maximum(total, norms.max()) if order == math.inf else total + norms.pow(order).sum() / copies
    total = total.nan_to_num(nan=math.inf, posinf=math.inf)  # a maximum over ranks may drop a NaN
    if dist.is_initialized() and dist.get_world_size() > 1:
        dist.all_reduce(total, dist.ReduceOp.MAX if order == math.inf else dist.ReduceOp.SUM)
    norm = (total if order == math.inf else total.pow(1 / order)).float()

    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(f"the gradients' norm of order {norm_type} is non-finite, so they cannot be clipped")
    if max_norm > 0:
        coefficient = torch.where(norm.isfinite(), (max_norm / (norm + 1e-6)).clamp(max=1.0), 1.0)
        for (own_device, _, _), parts in groups.items():
            if foreach is not False:
                foreach_multiply(parts, coefficient.to(own_device))
            else:
                for part in parts:
                    part.mul_(coefficient.to(own_device))
    return norm
