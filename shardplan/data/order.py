"""Which examples each step takes. It depends on the seed and the data alone, never on the layout."""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from shardplan.data.rows import bad_data
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.training import Steps, Training
from shardplan.schemas.runs import Progress


@lru_cache(maxsize=2)
def _shuffled(examples: int, seed: int, epoch: int) -> NDArray[np.int64]:
    # RandomState, unlike Generator, gives the same stream in every numpy release.
    return np.random.RandomState([seed % 2**32, seed >> 32, epoch]).permutation(examples)


def held_out(examples: int, fraction: float) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The rows to train on and to evaluate on, at least one each. Jobs with other seeds get the same split."""
    count = min(max(round(examples * fraction), 1), examples - 1)
    order = np.random.RandomState(0).permutation(examples)
    return np.sort(order[count:]), np.sort(order[:count])


def end_of_run(training: Training, examples: int, done: Progress) -> Progress:
    """Where the run ends if it continues from `done`. Only the last step can have a short batch."""
    if isinstance(training.length, Steps):
        steps = max(training.length.steps - done.step, 0)
        return Progress(step=done.step + steps, examples=done.examples + steps * training.batch_size)
    total = max(round(training.length.epochs * examples), 1)
    left = max(total - done.examples, 0)
    return Progress(step=done.step + math.ceil(left / training.batch_size), examples=done.examples + left)


def is_past_the_end(training: Training, examples: int, done: Progress) -> bool:
    asked = end_of_run(training, examples, Progress())
    return done.step > asked.step if isinstance(training.length, Steps) else done.examples > asked.examples


def rows_at(positions: range, examples: int, seed: int, shuffle: bool) -> list[int]:
    """The data row at each position of the run. With `shuffle`, each epoch has its own order."""
    places = (divmod(position, examples) for position in positions)
    return [int(_shuffled(examples, seed, epoch)[row]) if shuffle else row for epoch, row in places]


def split_off(plan: Plan, examples: int) -> tuple[NDArray[np.int64], NDArray[np.int64]] | None:
    """The rows to train on and to evaluate on, if the plan has a held-out fraction."""
    fraction = plan.data and plan.data.eval and plan.data.eval.fraction
    if fraction and examples < 2:
        raise bad_data("the data has one row, so none can be held out", "remove data.eval")
    return held_out(examples, fraction) if fraction else None
