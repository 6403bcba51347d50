"""Gradient accumulation over the micro-batches of one optimizer step."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from shardplan.data.examples import StepBatch
from shardplan.data.packing import assign_in_groups
from shardplan.runtime.sharded import ShardedModel
from shardplan.schemas.mesh import LOSS_AXES
from shardplan.training.objectives.interface import Losses, TrainingObjective
from shardplan.training.passes import SUMMED_OVER, Rewards, assign_within_budget, set_baseline
from shardplan.training.pipelined import run_pipeline
from shardplan.training.router_loss import balancing_loss, routing_totals


@dataclass(frozen=True)
class PreparedStep:
    """This rank's micro-batches, on their way to its device."""

    batch: StepBatch[Any]
    micro_batches: Sequence[Any]
    rewards: Rewards
    """Filled as they run."""


def prepare_step(sharded: ShardedModel[Any], objective: TrainingObjective, batch: StepBatch[Any]) -> PreparedStep:
    """It does not wait for the device, so it can run while that finishes the step before."""
    ranks, router = sharded.ranks, sharded.plan.training.router_loss
    if router:
        rounds = assign_in_groups(batch.lengths, ranks.data_ranks, router.batch_size or len(batch.lengths))
    else:
        rounds = assign_within_budget(sharded.plan, batch)
    bins = [each[ranks.data_rank] for each in rounds]
    micro_batches = [objective.collate(batch.fetch(each), ranks.device) for each in bins]
    return PreparedStep(batch, micro_batches, Rewards(sharded, bins, len(batch.lengths)))


def accumulate_gradients(
    sharded: ShardedModel[Any], objective: TrainingObjective, batch: StepBatch[Any] | PreparedStep
) -> torch.Tensor:
    """A collective. Returns the step's mean loss and its weighted router loss, as two numbers."""
    step = batch if isinstance(batch, PreparedStep) else prepare_step(sharded, objective, batch)
    ranks, router, count = sharded.ranks, sharded.plan.training.router_loss, len(step.micro_batches)
    totals = torch.zeros(2, device=ranks.device)

    def loss_of(index: int, losses: Losses, routing: torch.Tensor | None) -> torch.Tensor:
        step.rewards.add(index, losses)
        terms = [losses.summed / max(step.batch.label_count, 1)]
        if router and routing is not None:
            balance = balancing_loss(routing, router.top_k, partial(ranks.sum_over, axes=LOSS_AXES))
            terms.append(balance * router.coefficient / count)
        loss = torch.stack(terms)
        totals[: len(loss)] += loss.detach()
        return loss.sum()

    set_baseline(sharded, objective, step.batch)
    if sharded.plan.layout.pipeline:
        with sharded.micro_batch():
            run_pipeline(sharded, objective, step.micro_batches, loss_of)
    else:
        for number, micro_batch in enumerate(step.micro_batches, start=1):
            with sharded.micro_batch(last=number == count), objective(micro_batch, router is not None) as losses:
                routing = routing_totals(losses.router_logits, micro_batch.real, router.top_k) if router else None
                loss_of(number - 1, losses, routing).backward()
    ranks.sum_over(totals, SUMMED_OVER)
    return totals
