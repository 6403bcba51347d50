"""Gradient accumulation over the micro-batches of one optimizer step."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from shardplan.data.examples import StepBatch
from shardplan.data.packing import Round, assign_examples, assign_in_groups
from shardplan.runtime.sharded import ShardedModel
from shardplan.schemas.mesh import LOSS_AXES, Axis
from shardplan.schemas.plan import Plan
from shardplan.training.objectives.interface import TrainingObjective
from shardplan.training.pipelined import run_pipeline
from shardplan.training.router_loss import balancing_loss, routing_totals


def assign_within_budget(plan: Plan, lengths: Sequence[int]) -> list[Round]:
    """Counts each example's virtual tokens, since many short examples have more of them than a few long ones."""
    virtual, max_length = plan.forward.virtual_tokens, plan.training.max_length
    budget = plan.micro_batch_tokens * (max_length + virtual) // max_length
    prompted = [length + virtual for length in lengths]
    fewest_rounds = plan.layout.pipeline.micro_batches if plan.layout.pipeline else 1
    return assign_examples(prompted, plan.layout.mesh.data_ranks, budget, plan.forward.batching, fewest_rounds)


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
    totals = torch.zeros(2, device=ranks.device)

    def loss_of(summed: torch.Tensor, routing: torch.Tensor | None) -> torch.Tensor:
        terms = [summed / max(step.batch.label_count, 1)]
        if router and routing is not None:
            balance = balancing_loss(routing, router.top_k, partial(ranks.sum_over, axes=LOSS_AXES))
            terms.append(balance * router.coefficient / count)
        loss = torch.stack(terms)
        totals[: len(loss)] += loss.detach()
        return loss.sum()

    if sharded.plan.layout.pipeline:
        with sharded.micro_batch():
            run_pipeline(sharded, objective, step.micro_batches, loss_of)
    else:
        for number, micro_batch in enumerate(step.micro_batches, start=1):
            with sharded.micro_batch(last=number == count), objective(micro_batch, router is not None) as losses:
                routing = routing_totals(losses.router_logits, micro_batch.real, router.top_k) if router else None
                loss_of(losses.summed, routing).backward()
    ranks.sum_over(totals, (*LOSS_AXES, Axis.PIPELINE))
    return totals
