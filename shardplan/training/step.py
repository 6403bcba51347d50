"""The gradients of one optimizer step."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Protocol

import torch

from shardplan.data.examples import StepBatch
from shardplan.data.packing import assign_examples, assign_in_groups
from shardplan.runtime.sharded import ShardedModel
from shardplan.schemas.mesh import DATA_AXES
from shardplan.training.forward import Losses
from shardplan.training.router_loss import balancing_loss


class Objective(Protocol):
    """Turns examples into a micro-batch, and that into its summed loss."""

    def collate(self, examples: Sequence[Any], device: torch.device) -> Any: ...

    def __call__(self, batch: Any, with_router_logits: bool = False) -> AbstractContextManager[Losses]: ...


def accumulate_gradients(sharded: ShardedModel[Any], forward: Objective, batch: StepBatch[Any]) -> torch.Tensor:
    """A collective. Returns the step's mean loss over labelled tokens and its weighted router loss, as two numbers."""
    plan, ranks, router = sharded.plan, sharded.ranks, sharded.plan.training.router_loss
    if router:
        rounds = assign_in_groups(batch.lengths, ranks.data_ranks, router.batch_size)
    else:
        rounds = assign_examples(batch.lengths, ranks.data_ranks, plan.micro_batch_tokens, plan.forward.batching)
    sum_over_ranks = partial(ranks.sum_over, axes=DATA_AXES)
    totals = torch.zeros(2, device=ranks.device)
    for bins in rounds:
        micro_batch = forward.collate(batch.fetch(bins[ranks.data_rank]), ranks.device)
        with sharded.micro_batch(last=bins is rounds[-1]), forward(micro_batch, router is not None) as losses:
            terms = [losses.tokens / max(batch.label_count, 1)]
            if router:
                balance = balancing_loss(losses.router_logits, micro_batch.real, router.top_k, sum_over_ranks)
                terms.append(balance * router.coefficient / len(rounds))
            loss = torch.stack(terms)
            loss.sum().backward()
        totals[: len(loss)] += loss.detach()
    sum_over_ranks(totals)
    return totals
