"""The loss of the weights as they are, with no update."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from shardplan.data.examples import ExampleSource, StepBatch
from shardplan.runtime.sharded import ShardedModel
from shardplan.schemas.plan.training import Training
from shardplan.training.objectives.interface import TrainingObjective
from shardplan.training.passes import forward_passes, set_baseline
from shardplan.training.trackers.rewards import reward_metrics

# Assigned to the ranks together, so that few ranks are left without work.
_EXAMPLES_AT_ONCE = 1024


def measure(sharded: ShardedModel, objective: TrainingObjective, batches: Iterable[StepBatch[Any]]) -> dict[str, float]:
    """A collective: the mean `loss` over all labels, and any metrics of the rewards."""
    labels, totals, rewards = 0, [], []
    with sharded.evaluating():
        for batch in batches:
            labels += batch.label_count
            set_baseline(sharded, objective, batch)
            total, its_rewards = forward_passes(sharded, objective, batch)
            totals.append(total)
            rewards.append(its_rewards)
    if not labels:
        return {"loss": math.nan}
    return {"loss": torch.stack(totals).sum().item() / labels, **reward_metrics(torch.cat(rewards).cpu())}


def in_portions(examples: Sequence[int], training: Training) -> Iterator[Sequence[int]]:
    at_once = max(_EXAMPLES_AT_ONCE, training.step_tokens // training.example_tokens)
    return (examples[start : start + at_once] for start in range(0, len(examples), at_once))


def evaluate(sharded: ShardedModel, objective: TrainingObjective, data: ExampleSource) -> dict[str, float]:
    """A collective. Each name starts with `eval_`."""
    batches = map(data.batch, in_portions(range(len(data)), sharded.plan.training))
    return {f"eval_{name}": value for name, value in measure(sharded, objective, batches).items()}
