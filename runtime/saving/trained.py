"""What an export is made from: a model's structure, and a way to get each of its weights."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn

from shardplan.runtime.adapters.scheme import Tensors
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.layout import PlannedParameter


@dataclass(frozen=True)
class Trained:
    module: nn.Module
    """It gives the structure and the buffers. Its weights are not read."""
    plan: Plan
    device: torch.device
    """Where this rank's collectives run."""
    gather: Callable[[PlannedParameter, int], torch.Tensor | None]
    """A collective. The given rank gets the whole weight, in host memory, and the others None."""

    @property
    def is_first_rank(self) -> bool:
        return dist.get_rank() == 0

    def gathered(self, wanted: dict[str, PlannedParameter]) -> Tensors:
        """A collective. Empty on all ranks but the first."""
        return {name: weight for name, planned in wanted.items() if (weight := self.gather(planned, 0)) is not None}
