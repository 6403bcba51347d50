"""The gradients of one optimizer step."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

import torch

from shardplan.runtime.sharded import ShardedModel
from shardplan.schemas.base import DATA_AXES
from shardplan.training.examples import Example
from shardplan.training.forward import Losses
from shardplan.training.packing import deal, deal_in_groups
from shardplan.training.router_loss import balancing_loss

AnyExample = TypeVar("AnyExample")


@dataclass(frozen=True)
class StepBatch(Generic[AnyExample]):
    """A step's examples over all ranks. Each rank knows their sizes, and fetches only its own."""

    lengths: Sequence[int]
    label_count: int
    fetch: Callable[[Sequence[int]], Sequence[AnyExample]]

    @staticmethod
    def of(examples: Sequence[Example]) -> "StepBatch[Example]":
        return StepBatch(
            lengths=[len(example.input_ids) for example in examples],
            label_count=sum(example.label_count for example in examples),
            fetch=lambda indices: [examples[index] for index in indices],
        )


class Batches(Protocol):
    def __len__(self) -> int: ...

    def batch(self, examples: Sequence[int], start: int = 0) -> StepBatch[Any]:
        """`start` is how many examples the run has taken before these."""


class Objective(Protocol):
    """Turns examples into a micro-batch, and that into its summed loss."""

    def collate(self, examples: Sequence[Any], device: torch.device) -> Any: ...

    def __call__(self, batch: Any, with_router_logits: bool = False) -> AbstractContextManager[Losses]: ...


def accumulate_gradients(sharded: ShardedModel[Any], forward: Objective, batch: StepBatch[Any]) -> torch.Tensor:
    """A collective. Returns the step's mean loss over labelled tokens and its weighted router loss, as two numbers."""
    plan, ranks, router = sharded.plan, sharded.ranks, sharded.plan.training.router_loss
    if router:
        rounds = deal_in_groups(batch.lengths, ranks.data_ranks, router.batch_size)
    else:
        rounds = deal(batch.lengths, ranks.data_ranks, plan.micro_batch_tokens, plan.forward.batching)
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
