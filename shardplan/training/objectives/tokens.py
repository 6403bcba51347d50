"""The base of every objective that trains a language model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from transformers import PreTrainedModel

from shardplan.data.examples import IGNORED, Example
from shardplan.schemas.plan.forward import Forward
from shardplan.training.forward import LanguageModelForward
from shardplan.training.micro_batch import ExampleTargets, MicroBatch, collate
from shardplan.training.model_outputs import ModelOutputs
from shardplan.training.objectives.interface import Losses


class TokenObjective(ABC):
    """A subclass gives the loss, and the targets if they are not the next tokens."""

    def __init__(self, model: PreTrainedModel, settings: Forward) -> None:
        self._forward = LanguageModelForward(model, settings)
        self._is_packed = settings.batching == "packed"

    @abstractmethod
    def loss(self, outputs: ModelOutputs) -> torch.Tensor:
        """The sum over the micro-batch."""

    def targets(self, example: Example) -> ExampleTargets:
        """Each labelled token is predicted at the token before it."""
        next_labels = torch.tensor(example.labels[1:], dtype=torch.long)
        (positions,) = (next_labels != IGNORED).nonzero(as_tuple=True)
        return ExampleTargets(positions, next_labels[positions])

    def collate(self, examples: Sequence[Example], device: torch.device) -> MicroBatch:
        return collate(examples, self.targets, self._is_packed, device)

    def __call__(self, batch: MicroBatch, with_router_logits: bool = False) -> AbstractContextManager[Losses]:
        return self._forward.run(batch, self.loss, with_router_logits)
