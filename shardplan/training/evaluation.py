"""The loss on examples that are not trained on."""

import math

import torch

from shardplan.data.examples import ExampleSource
from shardplan.runtime.sharded import ShardedModel
from shardplan.schemas.mesh import LOSS_AXES
from shardplan.training.objectives.interface import TrainingObjective
from shardplan.training.step import assign_within_budget

# Assigned to the ranks together, so that few ranks are left without work.
_EXAMPLES_AT_ONCE = 1024


def evaluate(sharded: ShardedModel, objective: TrainingObjective, data: ExampleSource) -> float:
    """A collective: the mean loss over all labels. Every rank runs the same number of micro-batches."""
    plan, ranks = sharded.plan, sharded.ranks
    total = torch.zeros((), dtype=torch.float64, device=ranks.device)
    labels = 0
    examples = range(len(data))
    at_once = max(_EXAMPLES_AT_ONCE, plan.training.step_tokens // plan.training.max_length)
    with sharded.evaluating():
        for start in examples[::at_once]:
            batch = data.batch(examples[start : start + at_once])
            labels += batch.label_count
            for bins in assign_within_budget(plan, batch.lengths):
                local_examples = batch.fetch(bins[ranks.data_rank])
                with objective(objective.collate(local_examples, ranks.device)) as losses:
                    total += losses.summed
    ranks.sum_over(total, LOSS_AXES)
    return total.item() / labels if labels else math.nan
