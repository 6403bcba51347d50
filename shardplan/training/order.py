"""Which examples each step takes. It depends on the seed and the data alone, never on the layout."""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from shardplan.schemas.plan import Steps, Training


@lru_cache(maxsize=2)
def _shuffled(examples: int, seed: int, epoch: int) -> NDArray[np.int64]:
    # RandomState, unlike Generator, gives the same stream in every numpy release.
    return np.random.RandomState([seed % 2**32, seed >> 32, epoch]).permutation(examples)


def examples_in_run(training: Training, examples: int) -> int:
    if isinstance(training.length, Steps):
        return training.length.steps * training.batch_size
    return max(round(training.length.epochs * examples), 1)


def steps_in_run(training: Training, examples: int) -> int:
    return math.ceil(examples_in_run(training, examples) / training.batch_size)


def rows_of_step(step: int, training: Training, examples: int, shuffle: bool) -> list[int]:
    """Epochs follow each other in one stream, so only the run's last step can be short. Steps count from 1."""
    start = (step - 1) * training.batch_size
    stream = range(start, min(start + training.batch_size, examples_in_run(training, examples)))
    places = (divmod(position, examples) for position in stream)
    return [int(_shuffled(examples, training.seed, epoch)[row]) if shuffle else row for epoch, row in places]
