"""Which examples each step takes. It depends on the seed and the data alone, never on the layout."""

import itertools
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from shardplan.data.examples import ExampleSource
from shardplan.data.mixture import interleave, whole_weights
from shardplan.schemas.arithmetic import ceil_div
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.training import Epochs, Steps
from shardplan.schemas.runs import Progress

_SCANNED_AT_ONCE = 2**18


class _Cycle:
    """Endless passes over some examples. With a seed, each pass has an order of its own."""

    def __init__(self, examples: range, seed: int | None, source: int | None) -> None:
        self.examples = examples
        self._seed, self._source = seed, source
        # RandomState, unlike Generator, gives the same stream in every numpy release.
        self._random = np.random.RandomState()
        self._pass = lru_cache(maxsize=2)(self._shuffled)

    def _shuffled(self, seed: int, number: int) -> NDArray[np.int64]:
        self._random.seed([seed % 2**32, seed >> 32, number] + ([] if self._source is None else [self._source]))
        return self._random.permutation(len(self.examples))

    def take(self, turns: range) -> NDArray[np.int64]:
        size = len(self.examples)
        if self._seed is None or not turns:
            return self.examples.start + np.arange(turns.start, turns.stop) % size
        pieces = [
            self._pass(self._seed, number)[max(turns.start - number * size, 0) : turns.stop - number * size]
            for number in range(turns.start // size, ceil_div(turns.stop, size))
        ]
        return self.examples.start + np.concatenate(pieces)


class Order:
    """A run as one stream of examples. A position counts the examples before it, and a cursor starts a step.

    Under `batch_size`, the examples of one conversation count as one, so that no template changes a step's rows.
    """

    def __init__(self, plan: Plan, data: ExampleSource) -> None:
        assert plan.data is not None
        self._training = training = plan.training
        self._lengths = data.lengths
        source_starts = np.cumsum([0, *data.source_sizes])
        self._group_starts = None
        if training.batch_size and data.continued.any():
            self._group_starts = np.flatnonzero(np.concatenate(([True], ~data.continued)))
            self._lengths = np.add.reduceat(data.lengths, self._group_starts[:-1], dtype=np.int64)
            source_starts = self._group_starts.searchsorted(source_starts)
        self.epoch = len(self._lengths)
        seed = training.seed if plan.data.shuffle else None
        if weights := plan.data.weights:
            spans = itertools.pairwise(source_starts.tolist())
            self._cycles = [_Cycle(range(*span), seed, source) for source, span in enumerate(spans)]
        else:
            self._cycles = [_Cycle(range(self.epoch), seed, source=None)]
        self._weights = whole_weights(weights or [1])
        means = [self._lengths[cycle.examples.start : cycle.examples.stop].mean() for cycle in self._cycles]
        self._mean_length = float(np.average(means, weights=self._weights))

    def _end(self, length: Epochs) -> int:
        return max(round(length.epochs * self.epoch), 1)

    def _examples_at(self, positions: range) -> NDArray[np.int64]:
        examples = np.empty(len(positions), dtype=np.int64)
        for cycle, (indices, turns) in zip(self._cycles, interleave(positions, self._weights), strict=True):
            examples[indices] = cycle.take(turns)
        return examples

    def examples_at(self, positions: range) -> list[int]:
        """The examples at these consecutive positions."""
        drawn: list[int] = self._examples_at(positions).tolist()
        if (starts := self._group_starts) is None:
            return drawn
        return [example for group in drawn for example in range(starts[group], starts[group + 1])]

    def _cursors_after(self, cursor: int, at_once: int) -> Iterator[int]:
        """Where each step of `batch_tokens` ends, from `cursor` on. Reads the lengths of `at_once` examples a time."""
        tokens = self._training.step_tokens
        while True:
            lengths = self._lengths[self._examples_at(range(cursor, cursor + at_once))]
            before = np.concatenate(([0], np.cumsum(lengths, dtype=np.int64)))
            taken = 0
            while before[-1] - before[taken] > tokens:
                fitting = int(before.searchsorted(before[taken] + tokens, side="right")) - 1
                taken = max(fitting, taken + 1)
                yield cursor + taken
            cursor += taken
            if not taken:
                at_once *= 2

    def step_at(self, cursor: int) -> range:
        """The positions of the step that starts at `cursor`. Only the end of the last epoch shortens a step."""
        training = self._training
        if training.batch_size:
            stop = cursor + training.batch_size
        else:
            expected = int(training.step_tokens / self._mean_length)
            stop = next(self._cursors_after(cursor, at_once=2 * expected + 2))
        return range(cursor, min(stop, self._end(training.length)) if isinstance(training.length, Epochs) else stop)

    def total_steps(self, done: Progress | None = None) -> int:
        """The number of the last step, if the run goes on from `done`, or by default from its start."""
        training, done = self._training, done or Progress()
        if isinstance(training.length, Steps):
            return max(training.length.steps, done.step)
        end = self._end(training.length)
        if done.examples >= end:
            return done.step
        if training.batch_size:
            return done.step + ceil_div(end - done.examples, training.batch_size)
        cursors = self._cursors_after(done.examples, at_once=min(end - done.examples, _SCANNED_AT_ONCE))
        return next(step for step, cursor in enumerate(cursors, start=done.step + 1) if cursor >= end)

    def _stretches(self) -> Iterator[range]:
        """The positions of the whole run, a part at a time."""
        length = self._training.length
        if isinstance(length, Epochs):
            end = self._end(length)
        elif self._training.batch_size:
            end = length.steps * self._training.batch_size
        else:
            step = range(0)
            for _ in range(length.steps):
                yield (step := self.step_at(step.stop))
            return
        yield from (range(start, min(start + _SCANNED_AT_ONCE, end)) for start in range(0, end, _SCANNED_AT_ONCE))

    def examples_in_run(self) -> list[int]:
        """Those that some step takes, each once. It is for data without `continued` examples."""
        is_taken, count = np.zeros(self.epoch, bool), 0
        for positions in self._stretches():
            examples = np.unique(self._examples_at(positions))
            count += int(np.count_nonzero(~is_taken[examples]))
            is_taken[examples] = True
            if count == self.epoch:
                break
        taken: list[int] = np.flatnonzero(is_taken).tolist()
        return taken

    def is_past_the_end(self, done: Progress) -> bool:
        length = self._training.length
        return done.step > length.steps if isinstance(length, Steps) else done.examples > self._end(length)

    def completes_a_part(self, positions: range, parts: int) -> bool:
        """Whether a part ends at one of the positions, if each epoch is cut into that many equal parts."""
        return positions.stop * parts // self.epoch > positions.start * parts // self.epoch

    def estimated_tokens(self) -> int:
        """Of the whole run, so that a resumed run makes the same choice about `torch.compile`."""
        training = self._training
        if isinstance(training.length, Epochs):
            return round(self._end(training.length) * self._mean_length)
        each_step = training.batch_size * self._mean_length if training.batch_size else training.step_tokens
        return round(training.length.steps * each_step)
