"""Gradient accumulation over the micro-batches of one optimizer step."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from shardplan.data.examples import StepBatch
from shardplan.data.packing import Round, assign_examples, assign_in_groups
from shardplan.runtime.sharded import ShardedModel
from shardplan.schemas.mesh import LOSS_AXES
from shardplan.schemas.plan import Plan
from shardplan.training.objectives.interface import TrainingObjective
from shardplan.training.router_loss import balancing_loss


def assign_within_budget(plan: Plan, lengths: Sequence[int]) -> list[Round]:
    """Counts each example's virtual tokens, since many short examples have more of them than a few long ones."""
    virtual, max_length = plan.forward.virtual_tokens, plan.training.max_length
    budget = plan.micro_batch_tokens * (max_length + virtual) // max_length
    prompted = [length + virtual for length in lengths]
    return assign_examples(prompted, plan.layout.mesh.data_ranks, budget, plan.forward.batching)


@dataclass(frozen=True)
class PreparedStep:
    """This rank's micro-batches, on their way to its device."""

    batch: StepBatch[Any]
    micro_batches: Sequence[Any]


def prepare_step(sharded: ShardedModel[Any], objective: TrainingObjective, batch: StepBatch[Any]) -> PreparedStep:
    """It does not wait for the device, so it can run while that finishes the step before."""
    ranks, router = sharded.ranks, sharded.plan.training.router_loss
    if router:
        rounds = assign_in_groups(batch.lengths, ranks.data_ranks, router.batch_size or len(batch.lengths))
    else:
        rounds = assign_within_budget(sharded.plan, batch.lengths)
    return PreparedStep(batch, [objective.collate(batch.fetch(bins[ranks.data_rank]), ranks.device) for bins in rounds])


def accumulate_gradients(
    sharded: ShardedModel[Any], objective: TrainingObjective, batch: StepBatch[Any] | PreparedStep
) -> torch.Tensor:
    """A collective. Returns the step's mean loss and its weighted router loss, as two numbers."""
    step = batch if isinstance(batch, PreparedStep) else prepare_step(sharded, objective, batch)
    ranks, router, count = sharded.ranks, sharded.plan.training.router_loss, len(step.micro_batches)
    sum_over_ranks = partial(ranks.sum_over, axes=LOSS_AXES)
    totals = torch.zeros(2, device=ranks.device)
    for number, micro_batch in enumerate(step.micro_batches, start=1):
        with sharded.micro_batch(last=number == count), objective(micro_batch, router is not None) as losses:
            terms = [losses.summed / max(step.batch.label_count, 1)]
            if router:
                balance = balancing_loss(losses.router_logits, micro_batch.real, router.top_k, sum_over_ranks)
                terms.append(balance * router.coefficient / count)
            loss = torch.stack(terms)
            loss.sum().backward()
        totals[: len(loss)] += loss.detach()
    sum_over_ranks(totals)
    return totals
