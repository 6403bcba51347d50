"""What the training step asks of an objective."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import torch


class Losses(NamedTuple):
    summed: torch.Tensor
    """The sum over the micro-batch. The step divides it by its batch's `label_count`."""
    router_logits: tuple[torch.Tensor, ...] = ()
    rewards: torch.Tensor | None = None
    """Of a preference objective: (examples, 2), for the metrics."""


class TrainingObjective(Protocol):
    """An example is whatever the objective's data yields. It is never split over data ranks or micro-batches."""

    def collate(self, examples: Sequence[Any], device: torch.device) -> Any:
        """Makes a micro-batch of this rank's examples."""

    def __call__(self, batch: Any, with_router_logits: bool = False) -> AbstractContextManager[Losses]:
        """Runs the forward pass. Run the backward pass inside the context, where checkpointed blocks can run again."""
