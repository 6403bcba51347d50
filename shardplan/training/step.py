"""Gradient accumulation over the micro-batches of one optimizer step."""

from collections.abc import Sequence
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


def accumulate_gradients(
    sharded: ShardedModel[Any], objective: TrainingObjective, batch: StepBatch[Any]
) -> torch.Tensor:
    """A collective. Returns the step's mean loss and its weighted router loss, as two numbers."""
    plan, ranks = sharded.plan, sharded.ranks
    router = plan.training.router_loss
    if router:
        rounds = assign_in_groups(batch.lengths, ranks.data_ranks, router.batch_size or len(batch.lengths))
    else:
        rounds = assign_within_budget(plan, batch.lengths)
    sum_over_ranks = partial(ranks.sum_over, axes=LOSS_AXES)
    totals = torch.zeros(2, device=ranks.device)
    for bins in rounds:
        micro_batch = objective.collate(batch.fetch(bins[ranks.data_rank]), ranks.device)
        with sharded.micro_batch(last=bins is rounds[-1]), objective(micro_batch, router is not None) as losses:
            terms = [losses.summed / max(batch.label_count, 1)]
            if router:
                balance = balancing_loss(losses.router_logits, micro_batch.real, router.top_k, sum_over_ranks)
                terms.append(balance * router.coefficient / len(rounds))
            loss = torch.stack(terms)
            loss.sum().backward()
        totals[: len(loss)] += loss.detach()
    sum_over_ranks(totals)
    return totals
