"""Assigns a batch's examples to this rank's micro-batches, and runs those without gradients."""

from collections.abc import Sequence
from typing import Any

import torch

from shardplan.data.examples import StepBatch
from shardplan.data.packing import Bin, Round, assign_examples
from shardplan.runtime.sharded import ShardedModel
from shardplan.runtime.tensors import uploaded
from shardplan.schemas.mesh import LOSS_AXES, Axis
from shardplan.schemas.objectives import OnPreferences
from shardplan.schemas.plan import Plan
from shardplan.training.objectives.answers import AnswerObjective
from shardplan.training.objectives.interface import Losses, TrainingObjective
from shardplan.training.objectives.preference import KtoObjective
from shardplan.training.pipelined import run_pipeline

SUMMED_OVER = (*LOSS_AXES, Axis.PIPELINE)
"""One rank along these axes has each example's loss and rewards."""


def assign_within_budget(plan: Plan, batch: StepBatch[Any]) -> list[Round]:
    """Counts each example's virtual tokens, since many short examples have more of them than a few long ones."""
    virtual, max_length, batching = plan.forward.virtual_tokens, plan.training.max_length, plan.forward.batching
    budget = plan.micro_batch_tokens * (max_length + virtual) // max_length
    sizes = [
        len(lengths) * virtual + (sum(lengths) if batching == "packed" else len(lengths) * max(lengths))
        for lengths in batch.sequence_lengths
    ]
    fewest_rounds = plan.layout.pipeline.micro_batches if plan.layout.pipeline else 1
    work = batch.distinct_tokens if plan.forward.shares_prompts else None
    return assign_examples(sizes, plan.layout.mesh.data_ranks, budget, batching, fewest_rounds, work)


class Rewards:
    """Collects the rewards of a batch's examples, from whichever rank and micro-batch has them."""

    def __init__(self, sharded: ShardedModel[Any], bins: Sequence[Bin], examples: int) -> None:
        self._ranks, self._bins, self._examples = sharded.ranks, bins, examples
        self._is_wanted = isinstance(sharded.plan.objective, OnPreferences)
        self._found: dict[int, torch.Tensor] = {}

    def add(self, micro_batch: int, losses: Losses) -> None:
        if losses.rewards is not None:
            self._found[micro_batch] = losses.rewards

    def of_all_ranks(self) -> torch.Tensor:
        """A collective: (examples, 2), on the device. It is empty for an objective without rewards."""
        if not self._is_wanted:
            return torch.empty(0, 2)
        rewards = torch.zeros(self._examples, 2, device=self._ranks.device)
        if self._found:
            examples = torch.tensor([each for at in self._found for each in self._bins[at]], dtype=torch.long)
            rewards.index_copy_(0, uploaded(examples, rewards.device), torch.cat(list(self._found.values())))
        self._ranks.sum_over(rewards, SUMMED_OVER)
        return rewards


def forward_passes(
    sharded: ShardedModel[Any], objective: TrainingObjective, batch: StepBatch[Any]
) -> tuple[torch.Tensor, torch.Tensor]:
    """A collective, for use while evaluating: the batch's summed loss, and its examples' rewards."""
    ranks = sharded.ranks
    bins = [each[ranks.data_rank] for each in assign_within_budget(sharded.plan, batch)]
    total = torch.zeros((), dtype=torch.float64, device=ranks.device)
    rewards = Rewards(sharded, bins, len(batch.lengths))

    def add(index: int, losses: Losses, routing: object = None) -> torch.Tensor:
        rewards.add(index, losses)
        return total.add_(losses.summed)

    micro_batches = (objective.collate(batch.fetch(each), ranks.device) for each in bins)
    if sharded.plan.layout.pipeline:
        run_pipeline(sharded, objective, list(micro_batches), add)
    else:
        for index, micro_batch in enumerate(micro_batches):
            with objective(micro_batch) as losses:
                add(index, losses)
    ranks.sum_over(total, SUMMED_OVER)
    return total, rewards.of_all_ranks()


def log_ratios(sharded: ShardedModel[Any], objective: AnswerObjective, batch: StepBatch[Any]) -> torch.Tensor:
    """A collective: (examples, answers), each log-probability less its reference, which is 0 until it is known."""
    with sharded.evaluating(), objective.measuring():
        return forward_passes(sharded, objective, batch)[1][:, : objective.answers_each]


def set_baseline(sharded: ShardedModel[Any], objective: TrainingObjective, batch: StepBatch[Any]) -> None:
    """A collective. KTO's loss needs a mean over the whole batch before the first micro-batch runs."""
    if isinstance(objective, KtoObjective):
        assert batch.mismatched is not None
        objective.baseline = log_ratios(sharded, objective, batch.mismatched).mean().clamp(min=0)
