"""The losses of the preference objectives, from each answer's summed log-probability or its score."""

import math

import torch
from torch.nn.functional import logsigmoid
from transformers import PreTrainedModel

from shardplan.data.examples import Example
from shardplan.runtime.parallel.context import ContextGroup
from shardplan.schemas.objectives import Dpo, Kto, Orpo, Reward, SimPo
from shardplan.schemas.plan.forward import Forward
from shardplan.training.micro_batch import AnswerTable, ExampleTargets
from shardplan.training.model_outputs import LogitOutputs, ModelOutputs
from shardplan.training.objectives.answers import AnswerObjective, Judgement

# An answer of probability 1 would have infinite odds.
_HIGHEST_LOG_PROB = -1e-7


def _margins(rewards: torch.Tensor) -> torch.Tensor:
    return rewards[:, 0] - rewards[:, 1]


def _dpo(settings: Dpo, log_probs: torch.Tensor, table: AnswerTable) -> Judgement:
    log_ratios = log_probs - table.references
    rewards = settings.beta * (log_ratios / table.label_counts if settings.length_normalized else log_ratios)
    margins, smoothing = _margins(rewards), settings.label_smoothing
    if settings.loss == "ipo":
        losses = ((margins - 0.5) / settings.beta) ** 2
    else:
        losses = -(1 - smoothing) * logsigmoid(margins) - smoothing * logsigmoid(-margins)
    return Judgement(losses - settings.sft_weight * (log_probs / table.label_counts)[:, 0], rewards)


def _orpo(settings: Orpo, log_probs: torch.Tensor, table: AnswerTable) -> Judgement:
    means = log_probs / table.label_counts
    log_odds = means - (-means.clamp(max=_HIGHEST_LOG_PROB).expm1()).log()
    return Judgement(-means[:, 0] - settings.beta * logsigmoid(_margins(log_odds)), settings.beta * means)


def _simpo(settings: SimPo, log_probs: torch.Tensor, table: AnswerTable) -> Judgement:
    rewards = settings.beta * log_probs / table.label_counts
    return Judgement(-logsigmoid(_margins(rewards) - settings.gamma), rewards)


class PairObjective(AnswerObjective):
    def __init__(
        self, model: PreTrainedModel, forward: Forward, context: ContextGroup | None, settings: Dpo | Orpo | SimPo
    ) -> None:
        super().__init__(model, forward, context)
        self._settings = settings

    def judge(self, values: torch.Tensor, table: AnswerTable) -> Judgement:
        match self._settings:
            case Dpo():
                return _dpo(self._settings, values, table)
            case Orpo():
                return _orpo(self._settings, values, table)
            case SimPo():
                return _simpo(self._settings, values, table)


class KtoObjective(AnswerObjective):
    answers_each = 1

    def __init__(self, model: PreTrainedModel, forward: Forward, context: ContextGroup | None, settings: Kto) -> None:
        super().__init__(model, forward, context)
        self._settings = settings
        self.baseline: torch.Tensor | float = 0.0
        """The model's divergence from the reference, as the whole step's mismatched pairs show it."""

    def judge(self, values: torch.Tensor, table: AnswerTable) -> Judgement:
        settings, is_desirable = self._settings, table.marks > 0
        log_ratios = (values - table.references)[:, 0]
        gains = settings.beta * (log_ratios - self.baseline)
        losses = torch.where(
            is_desirable, settings.desirable_weight * (-gains).sigmoid(), settings.undesirable_weight * gains.sigmoid()
        )
        is_its_side = torch.stack([is_desirable, ~is_desirable], dim=1)
        return Judgement(losses, (settings.beta * log_ratios)[:, None].where(is_its_side, math.nan))


class RewardObjective(AnswerObjective):
    def __init__(
        self, model: PreTrainedModel, forward: Forward, context: ContextGroup | None, settings: Reward
    ) -> None:
        super().__init__(model, forward, context)
        self._settings = settings

    def targets(self, example: Example) -> ExampleTargets:
        """The score is read at the last token. A filler has none."""
        positions = torch.tensor([len(example.input_ids) - 1] if example.label_count else [], dtype=torch.long)
        return ExampleTargets(positions, torch.zeros(len(positions)))

    def loss(self, outputs: ModelOutputs) -> torch.Tensor:
        assert isinstance(outputs, LogitOutputs)  # the plan of this objective has no loss kernel
        return outputs.logits()[:, 0].clone()  # FSDP warns of a view

    def judge(self, values: torch.Tensor, table: AnswerTable) -> Judgement:
        off_center = values.sum(dim=1) ** 2
        return Judgement(
            -logsigmoid(_margins(values) - table.marks) + self._settings.center_weight * off_center, values
        )
