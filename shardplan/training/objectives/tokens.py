"""The base of every objective that trains a language model."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from transformers import PreTrainedModel

from shardplan.data.examples import IGNORED, Example
from shardplan.runtime.parallel.context import ContextGroup
from shardplan.schemas.plan.forward import Forward
from shardplan.training.forward import LanguageModelForward
from shardplan.training.micro_batch import ExampleTargets, MicroBatch, collate, own_share
from shardplan.training.model_outputs import ModelOutputs
from shardplan.training.objectives.interface import Losses


class TokenObjective(ABC):
    """A subclass gives the loss, and the targets if they are not the next tokens."""

    def __init__(self, model: PreTrainedModel, settings: Forward, context: ContextGroup | None = None) -> None:
        self._forward, self._context = LanguageModelForward(model, settings, context), context

    @abstractmethod
    def loss(self, outputs: ModelOutputs) -> torch.Tensor:
        """The sum over the micro-batch, or what `losses` makes that of. It is taken inside the model's call."""

    def targets(self, example: Example) -> ExampleTargets:
        """Each labelled token is predicted at the token before it."""
        next_labels = torch.tensor(example.labels[1:], dtype=torch.long)
        (positions,) = (next_labels != IGNORED).nonzero(as_tuple=True)
        return ExampleTargets(positions, next_labels[positions])

    def whole_row(self, examples: Sequence[Any]) -> MicroBatch:
        """The micro-batch before context parallelism shares it out."""
        return collate(examples, self.targets, self._forward.is_packed)

    def collate(self, examples: Sequence[Any], device: torch.device) -> MicroBatch:
        batch = self.whole_row(examples)
        return (own_share(batch, self._context) if self._context else batch).to(device)

    def kernels_for(self, batch: MicroBatch) -> AbstractContextManager[None]:
        """Around each pass. A pipeline runs other micro-batches between a forward pass and its backward pass."""
        return self._forward.kernels_for(batch)

    def losses(self, batch: MicroBatch, with_router_logits: bool = False) -> Losses:
        return self._forward.losses(batch, self.loss, with_router_logits)

    @contextmanager
    def __call__(self, batch: MicroBatch, with_router_logits: bool = False) -> Iterator[Losses]:
        with self.kernels_for(batch):
            yield self.losses(batch, with_router_logits)
