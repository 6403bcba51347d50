"""Supervised fine-tuning."""

import torch

from shardplan.training.model_outputs import ModelOutputs
from shardplan.training.objectives.tokens import TokenObjective


class SftObjective(TokenObjective):
    def loss(self, outputs: ModelOutputs) -> torch.Tensor:
        return outputs.cross_entropy()
