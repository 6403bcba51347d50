"""Assigns a step's examples to ranks and micro-batches. Every rank computes the same assignment."""

import heapq
import math
from collections.abc import Sequence
from functools import partial

from shardplan.schemas.graph.probe import Batching
from shardplan.schemas.plan.estimates import LEAST_PADDED_FILL

Bin = list[int]
"""The examples, by their index in the step, that one rank runs at once."""
Round = list[Bin]
"""One micro-batch: a bin for each rank, which may be empty."""


def _longest_first(lengths: Sequence[int], examples: Sequence[int]) -> list[int]:
    return sorted(examples, key=lambda example: -lengths[example])


def _balanced(lengths: Sequence[int], examples: Sequence[int], count: int) -> list[Bin]:
    """Each example, longest first, goes to the emptiest bin."""
    bins: list[Bin] = [[] for _ in range(count)]
    loads = [(0, index) for index in range(count)]
    for example in _longest_first(lengths, examples):
        load, index = loads[0]
        bins[index].append(example)
        heapq.heapreplace(loads, (load + lengths[example], index))
    return bins


def _packed(
    lengths: Sequence[int], work: Sequence[int] | None, ranks: int, budget: int, fewest_rounds: int
) -> list[Bin]:
    def total(sizes: Sequence[int], examples: Bin) -> int:
        return sum(sizes[example] for example in examples)

    tokens = sum(min(length, budget) for length in lengths)
    rounds = max(math.ceil(tokens / (ranks * budget)), fewest_rounds)
    while True:
        for sizes in (work, lengths) if work else (lengths,):
            bins = _balanced(sizes, range(len(lengths)), rounds * ranks)
            if all(len(each) <= 1 or total(lengths, each) <= budget for each in bins):
                return sorted(bins, key=partial(total, sizes), reverse=True)
        rounds += 1 + rounds // 16


def _padded(lengths: Sequence[int], ranks: int, budget: int, fewest_rounds: int) -> list[Bin]:
    """Examples of similar length share a round, assigned round-robin, so that ranks pad little and finish together."""
    bins: list[Bin] = []
    most_in_a_bin = len(lengths) if fewest_rounds == 1 else len(lengths) // (ranks * fewest_rounds)
    waiting = _longest_first(lengths, range(len(lengths)))
    while waiting:
        longest = lengths[waiting[0]]
        similar = sum(lengths[example] >= longest * LEAST_PADDED_FILL for example in waiting)
        per_rank = min(budget // longest, math.ceil(similar / ranks), most_in_a_bin)
        taken = ranks * max(per_rank, 1)
        bins += [waiting[rank:taken:ranks] for rank in range(ranks)]
        waiting = waiting[taken:]
    return bins


def assign_examples(
    lengths: Sequence[int],
    ranks: int,
    budget: int,
    batching: Batching,
    fewest_rounds: int = 1,
    work: Sequence[int] | None = None,
) -> list[Round]:
    """As few rounds as keep each bin within `budget` tokens. An example longer than that runs alone.

    There are at least `fewest_rounds`, as far as there are examples for them. Packed bins get equal `work`, where
    the budget allows, and otherwise equal tokens.
    """
    fewest_rounds = max(min(fewest_rounds, math.ceil(len(lengths) / ranks)), 1)
    if batching == "packed":
        bins = _packed(lengths, work, ranks, budget, fewest_rounds)
    else:
        bins = _padded(lengths, ranks, budget if batching == "padded" else 0, fewest_rounds)
    return [bins[start : start + ranks] for start in range(0, len(bins), ranks)]


def assign_in_groups(lengths: Sequence[int], ranks: int, group_size: int) -> list[Round]:
    """A round for each run of `group_size` examples, whatever the number of ranks."""
    examples = range(len(lengths))
    return [_balanced(lengths, examples[start : start + group_size], ranks) for start in examples[::group_size]]
