"""What the runtime asks of an adapter scheme."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import torch
from peft import PeftConfig
from safetensors.torch import save_file
from torch import nn
from torch.distributed.tensor import DTensor

from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.plan.adapters import Resolved

Settings = TypeVar("Settings", bound=Resolved, covariant=True)
Tensors = dict[str, torch.Tensor]
Weights = Mapping[str, torch.Tensor]
"""Whole tensors, by name in the live model."""
Read = Callable[[str], torch.Tensor]
"""From a name in the live model to the whole weight as it starts."""


@dataclass(frozen=True)
class PeftForm:
    config: PeftConfig | None
    """None: the tensors can only ride along with another scheme's."""
    tensors: Tensors


class Scheme(ABC, Generic[Settings]):
    task_type: str | None = "CAUSAL_LM"
    """As peft names it."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @abstractmethod
    def attach(self, model: nn.Module) -> None:
        """Adds its modules, with their weights on the meta device."""

    def computed(self, model: nn.Module) -> dict[str, Callable[[Read], torch.Tensor]]:
        """The weights that start neither as they are stored nor as they are drawn."""
        return {}

    def to_peft(self, model: nn.Module, weights: Weights) -> PeftForm | None:
        """None if peft has no exact form of it."""
        return None

    def save_beside_peft(self, form: PeftForm, folder: Path) -> None:
        """For a library with a file of its own."""
        return

    def merged(self, model: nn.Module, name: str, base: torch.Tensor, weights: Weights) -> torch.Tensor:
        """The base model's parameter `name`, with the adapter folded in."""
        return base


def bad_adapter(message: str, hint: str = "give the spec the rank, targets and options of that one") -> ShardplanError:
    return ShardplanError(codes.BAD_ADAPTER.at("adapter", message, hint))


def save_tensors(tensors: Weights, file: Path, **metadata: str) -> None:
    # Copied, because safetensors refuses tensors that share memory, as tied ones do.
    copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    save_file(copies, file, metadata={"format": "pt", **metadata})


def on_meta(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, device="meta"))


def linear_on_meta(inputs: int, outputs: int, bias: bool = False) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=bias, device="meta")


def own_part(weight: torch.Tensor) -> torch.Tensor:
    """What tensor parallelism left of it on this rank, inside autograd."""
    return weight.to_local() if isinstance(weight, DTensor) else weight
