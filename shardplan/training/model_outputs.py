"""What an objective can ask of a language model's forward pass, whichever loss kernel the plan chose."""

from abc import ABC, abstractmethod

import torch
from torch.nn.functional import cross_entropy

from shardplan.runtime.conformance import plan_mismatch
from shardplan.training.kernels.cross_entropy import ChunkedHead
from shardplan.training.micro_batch import MicroBatch


class ModelOutputs(ABC):
    """Each result is computed when it is asked for, and passes gradients back."""

    def __init__(self, batch: MicroBatch) -> None:
        self.batch = batch

    @abstractmethod
    def hidden_states(self) -> torch.Tensor:
        """The head's input, as (tokens, width), for each token of the flattened `batch.input_ids`."""

    @abstractmethod
    def target_log_probs(self) -> torch.Tensor:
        """The log-probability of each of `batch.targets`, in fp32."""

    @abstractmethod
    def cross_entropy(self) -> torch.Tensor:
        """Equal to `-log_probs().sum()`, and cheaper."""

    def log_probs(self) -> torch.Tensor:
        """For each example, the sum of its targets' log-probabilities. Under context parallelism, of this rank's."""
        by_example = self.target_log_probs().split(list(self.batch.target_counts))
        return torch.stack([each.sum() for each in by_example])


class ChunkedOutputs(ModelOutputs):
    """Computed from the hidden states a chunk at a time, so that the logits never exist all at once."""

    def __init__(self, batch: MicroBatch, hidden: torch.Tensor, head: ChunkedHead) -> None:
        super().__init__(batch)
        self._hidden, self._head = hidden, head

    def hidden_states(self) -> torch.Tensor:
        return self._hidden.flatten(0, -2)

    def target_log_probs(self) -> torch.Tensor:
        return self._head.log_probs(self.hidden_states()[self.batch.positions], self.batch.targets)

    def cross_entropy(self) -> torch.Tensor:
        return self._head.cross_entropy(self.hidden_states()[self.batch.positions], self.batch.targets)


class LogitOutputs(ModelOutputs):
    """Computed from the logits that the model returned."""

    def __init__(
        self, batch: MicroBatch, hidden: torch.Tensor | None, logits: torch.Tensor, virtual_tokens: int
    ) -> None:
        super().__init__(batch)
        self._hidden, self._logits, self._virtual_tokens = hidden, logits, virtual_tokens

    def hidden_states(self) -> torch.Tensor:
        if self._hidden is None:
            raise plan_mismatch("it did not call its head, whose input the objective needs")
        # p-tuning's prompt is still in front of each example here.
        prompt = self._virtual_tokens
        if self.batch.position_ids is None or not prompt:
            return self._hidden[:, prompt:].flatten(0, -2)
        examples = self._hidden[0].split([prompt + length for length in self.batch.lengths])
        return torch.cat([example[prompt:] for example in examples])

    def logits(self) -> torch.Tensor:
        """At the position of each target, in fp32."""
        return self._logits.flatten(0, -2)[self.batch.positions].float()

    def target_log_probs(self) -> torch.Tensor:
        return -cross_entropy(self.logits(), self.batch.targets.long(), reduction="none")

    def cross_entropy(self) -> torch.Tensor:
        return cross_entropy(self.logits(), self.batch.targets.long(), reduction="sum")
