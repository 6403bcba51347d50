"""Small helpers for parameters that may or may not be distributed."""

from collections.abc import Iterable

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardplan.runtime.compat.torch import is_persistent
from shardplan.schemas.names import leaf_of, parent_of
from shardplan.schemas.plan.layout import Box
from shardplan.schemas.precision import StoredType

TORCH_DTYPES: dict[StoredType, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16, "uint8": torch.uint8}


def slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(span.start, span.stop) for span in box)


def parameters_by_name(model: nn.Module) -> dict[str, nn.Parameter]:
    """A tied parameter appears under each of its names."""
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
        if is_persistent(model.get_submodule(parent_of(name)), leaf_of(name))
    }


def on_meta(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, device="meta"))


def linear_on_meta(inputs: int, outputs: int, bias: bool = False) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=bias, device="meta")


def local_shard(weight: torch.Tensor) -> torch.Tensor:
    """This rank's shard under tensor parallelism. Gradients flow through it."""
    return weight.to_local() if isinstance(weight, DTensor) else weight


def uploaded(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """The tensor on the device. A copy from pinned memory does not make the host wait."""
    if device.type == "cpu" or tensor.device.type != "cpu":
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)
