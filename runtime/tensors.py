"""Small helpers for parameters that may or may not be distributed."""

import logging
from collections.abc import Iterable

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardplan.schemas.names import leaf_of, parent_of
from shardplan.schemas.plan.layout import Box
from shardplan.schemas.precision import StoredType

TORCH_DTYPES: dict[StoredType, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16, "uint8": torch.uint8}

# It advises on the speed of gathering a tensor that two axes cut along one dim, which happens only to save it.
logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part, outside autograd."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def whole(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A collective: every rank must call it."""
    tensor = tensor.detach()
    return tensor.to(device).full_tensor() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]


def like(pattern: torch.Tensor, part: torch.Tensor) -> torch.Tensor:
    """`part`, as this rank's piece of a tensor that is distributed as `pattern` is."""
    if not isinstance(pattern, DTensor):
        return part
    # `DTensor.from_local` would move an offloaded shard to the mesh's device.
    return DTensor(part, pattern._spec, requires_grad=False)


def slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(span.start, span.stop) for span in box)


def parameters_by_name(model: nn.Module) -> dict[str, nn.Parameter]:
    """Under every name that they have."""
    return dict(model.named_parameters(remove_duplicate=False))


def names_by_parameter(model: nn.Module) -> dict[nn.Parameter, list[str]]:
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in parameters_by_name(model).items():
        names.setdefault(parameter, []).append(name)
    return names


def set_tensor(model: nn.Module, names: Iterable[str], tensor: torch.Tensor) -> None:
    """Replaces a parameter or buffer under all of its names, so that a tie survives."""
    for name in names:
        setattr(model.get_submodule(parent_of(name)), leaf_of(name), tensor)


def persistent_buffers(model: nn.Module) -> dict[str, torch.Tensor]:
    return {
        name: buffer
        for name, buffer in model.named_buffers()
        if leaf_of(name) not in model.get_submodule(parent_of(name))._non_persistent_buffers_set
    }
