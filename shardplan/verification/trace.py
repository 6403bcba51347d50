"""A few steps of training, recorded so that two ways of running them can be compared."""

import random
from dataclasses import dataclass, field

import torch

from shardplan.data.examples import IGNORED, Example
from shardplan.models.inspection.shrink import TOKENS
from shardplan.verification.case import MAX_LENGTH

NORM_TYPES = ("1", "2", "inf")

Tensors = dict[str, torch.Tensor]


@dataclass
class Trace:
    start: Tensors = field(default_factory=dict)
    """The trained weights, whole."""
    gradients: list[Tensors] = field(default_factory=list)
    numbers: list[dict[str, float]] = field(default_factory=list)
    """Each step's loss and norms."""
    end: Tensors = field(default_factory=dict)


def sample_steps(data_ranks: int, score_outputs: int | None = None) -> list[list[Example]]:
    """Uneven lengths over several micro-batches; then a step that leaves ranks with no labels or no examples."""
    generator = random.Random(0)

    def example(labelled: bool = True) -> Example:
        ids = generator.choices(TOKENS, k=generator.randint(4, MAX_LENGTH))
        unlabelled = generator.randint(1, len(ids) // 2) if labelled else len(ids)
        score = (
            None
            if score_outputs is None
            else float(generator.randrange(score_outputs) if score_outputs > 1 else generator.random())
        )
        return Example(ids, [IGNORED] * unlabelled + ids[unlabelled:], score)

    return [
        [example() for _ in range(9 * min(data_ranks, 8))],
        [example(), example(labelled=False)],
        [example() for _ in range(3)],
    ]
