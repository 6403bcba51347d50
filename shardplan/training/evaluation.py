"""The loss of the weights as they are, with no update."""

import math
from collections.abc import Iterable
from typing import Any

import torch

from shardplan.data.examples import ExampleSource, StepBatch
from shardplan.runtime.sharded import ShardedModel
from shardplan.schemas.mesh import LOSS_AXES, Axis
from shardplan.training.objectives.interface import TrainingObjective
from shardplan.training.pipelined import run_pipeline
from shardplan.training.step import assign_within_budget

# Assigned to the ranks together, so that few ranks are left without work.
_EXAMPLES_AT_ONCE = 1024


def mean_loss(sharded: ShardedModel, objective: TrainingObjective, batches: Iterable[StepBatch[Any]]) -> float:
    """A collective: the mean over all labels. Every rank runs the same number of micro-batches."""
    plan, ranks = sharded.plan, sharded.ranks
    total = torch.zeros((), dtype=torch.float64, device=ranks.device)
    labels = 0

    def add(summed: torch.Tensor, routing: object = None) -> torch.Tensor:
        return total.add_(summed)

    with sharded.evaluating():
        for batch in batches:
            labels += batch.label_count
            rounds = assign_within_budget(plan, batch.lengths)
            micro_batches = (objective.collate(batch.fetch(bins[ranks.data_rank]), ranks.device) for bins in rounds)
            if plan.layout.pipeline:
                run_pipeline(sharded, objective, list(micro_batches), add)
                continue
            for micro_batch in micro_batches:
                with objective(micro_batch) as losses:
                    add(losses.summed)
    ranks.sum_over(total, (*LOSS_AXES, Axis.PIPELINE))
    return total.item() / labels if labels else math.nan


def evaluate(sharded: ShardedModel, objective: TrainingObjective, data: ExampleSource) -> float:
    """A collective."""
    training, examples = sharded.plan.training, range(len(data))
    at_once = max(_EXAMPLES_AT_ONCE, training.step_tokens // training.max_length)
    batches = (data.batch(examples[start : start + at_once]) for start in examples[::at_once])
    return mean_loss(sharded, objective, batches)
