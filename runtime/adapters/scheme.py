"""The interface that each adapter scheme implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import torch
from peft import PeftConfig
from safetensors.torch import save_file
from torch import nn

from shardplan.runtime.adapters.reading import Read
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.plan.adapters import Resolved

Settings = TypeVar("Settings", bound=Resolved, covariant=True)
Tensors = dict[str, torch.Tensor]
Weights = Mapping[str, torch.Tensor]
"""Unsharded tensors, by name in the live model."""


@dataclass(frozen=True)
class PeftForm:
    config: PeftConfig | None
    """None if the tensors can be saved only together with another scheme's."""
    tensors: Tensors


class RuntimeScheme(ABC, Generic[Settings]):
    task_type: str | None = "CAUSAL_LM"
    """peft's name for the task."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @abstractmethod
    def attach(self, model: nn.Module) -> None:
        """Adds the adapter's modules, with their weights on the meta device."""

    def computed(self, model: nn.Module) -> dict[str, Callable[[Read], torch.Tensor]]:
        """A function for each weight whose initial value is computed from other weights."""
        return {}

    def computed_by_expert(self, model: nn.Module) -> dict[str, Callable[[Read, range], torch.Tensor]]:
        """As `computed`, for weights with a row for each expert. A function takes the experts to compute."""
        return {}

    def to_peft(self, model: nn.Module, weights: Weights) -> PeftForm | None:
        """None if peft cannot represent the adapter exactly."""
        return None

    def save_beside_peft(self, form: PeftForm, folder: Path) -> None:
        """Writes any file that another library needs besides peft's."""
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
