"""Classification and regression with `mlp_head`, which turns the model's logits into scores."""

import torch
from torch.nn.functional import cross_entropy, mse_loss

from shardplan.data.examples import Example
from shardplan.training.micro_batch import ExampleTargets
from shardplan.training.model_outputs import LogitOutputs, ModelOutputs
from shardplan.training.objectives.tokens import TokenObjective


class ScoringObjective(TokenObjective):
    def targets(self, example: Example) -> ExampleTargets:
        """The example's score, at its last token. A filler has none."""
        scores = [] if example.score is None else [example.score]
        last_token = len(example.input_ids) - 1
        return ExampleTargets(torch.full((len(scores),), last_token), torch.tensor(scores, dtype=torch.float32))

    def loss(self, outputs: ModelOutputs) -> torch.Tensor:
        assert isinstance(outputs, LogitOutputs)  # the plan of this objective has no loss kernel
        scores, targets = outputs.logits(), outputs.batch.targets
        if scores.shape[1] == 1:
            return mse_loss(scores[:, 0], targets, reduction="sum")
        return cross_entropy(scores, targets.long(), reduction="sum")
