"""One rank's part of a trained parameter, with its optimizer state."""

from dataclasses import dataclass

import torch
from torch import nn

from shardplan.runtime.compat.torch import local
from shardplan.runtime.tensors import TORCH_DTYPES
from shardplan.schemas.optimizers import PIECE_ELEMENTS, AdamW8bit, Optimizer, StateTensor, state_tensors
from shardplan.schemas.plan.layout import Box, PlannedParameter


@dataclass(frozen=True)
class Rates:
    lr: float
    weight_decay: float

    def decay(self, weight: torch.Tensor) -> None:
        if self.weight_decay:
            weight.mul_(1 - self.lr * self.weight_decay)


class TrainedShard:
    def __init__(self, parameter: nn.Parameter, planned: PlannedParameter, box: Box, rule: Optimizer) -> None:
        self.parameter, self.planned, self.box = parameter, planned, box
        self.state_tensors = state_tensors(rule, planned.dtype)
        # bitsandbytes takes the step as a number, and reading one from a GPU would wait for it.
        counter_device = torch.device("cpu") if isinstance(rule, AdamW8bit) else self.weight.device
        self.state = {tensor.name: self._zeros(tensor, counter_device) for tensor in self.state_tensors}

    def _zeros(self, tensor: StateTensor, counter_device: torch.device) -> torch.Tensor:
        device = counter_device if tensor.kind == "counter" else self.weight.device
        return torch.zeros(tensor.shape(tuple(self.weight.shape)), dtype=TORCH_DTYPES[tensor.dtype], device=device)

    @property
    def weight(self) -> torch.Tensor:
        """Looked up on each use, because FSDP moves a shard when it first pads or pins it."""
        return local(self.parameter).detach()

    @property
    def gradient(self) -> torch.Tensor:
        assert self.parameter.grad is not None
        return local(self.parameter.grad).contiguous()


def pieces(*tensors: torch.Tensor) -> list[tuple[torch.Tensor, ...]]:
    """Flat views of contiguous tensors of one size, small enough to expand to fp32."""
    size = PIECE_ELEMENTS[tensors[0].device.type]
    return list(zip(*(tensor.view(-1).split(size) for tensor in tensors), strict=True))
