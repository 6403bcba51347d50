"""Tokenised examples, and the batch of one step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

if TYPE_CHECKING:  # `check` does not wait for numpy
    import numpy as np
    from numpy.typing import NDArray

IGNORED = -100


@dataclass(frozen=True)
class Example:
    input_ids: Sequence[int]
    labels: Sequence[int]
    """Unshifted, as in transformers: the first is never predicted."""
    score: float | None = None
    """The example's class or regression target. A scoring head trains on it instead of the labels."""
    mark: float | None = None
    """That of the preference that this is a sequence of. A token file holds it in the score's place."""

    @property
    def label_count(self) -> int:
        if self.score is not None:
            return 1
        predicted = self.labels[1:]
        return len(predicted) - predicted.count(IGNORED)


class Boundary(IntEnum):
    """What ends with an example. It says where a step may end, and where held-out examples may begin."""

    NONE = 0
    PIECE = 1
    """A piece of a document, which repeats nothing of the others."""
    ROW = 2
    TURN = 3
    """The next example has a later turn of the same conversation, or is the same row's other preference."""
    ANSWER = 4
    """The chosen answer of a pair."""

    @property
    def may_part(self) -> bool:
        return self in (Boundary.PIECE, Boundary.ROW)


AnyExample = TypeVar("AnyExample")


@dataclass(frozen=True)
class StepBatch(Generic[AnyExample]):
    """A step's examples over all ranks. Each rank knows their sizes, and fetches only its own."""

    lengths: Sequence[int]
    label_count: int
    """What the step's summed loss is divided by."""
    fetch: Callable[[Sequence[int]], Sequence[AnyExample]]
    grouped_lengths: Sequence[Sequence[int]] | None = None
    """If an example is several sequences, their lengths. `lengths` has the sums."""
    distinct_tokens: Sequence[int] | None = None
    """Of each such example, if the start that its sequences share counts once."""
    mismatched: "StepBatch[AnyExample] | None" = None
    """For KTO, each example's prompt with another's answer."""

    @property
    def sequence_lengths(self) -> Sequence[Sequence[int]]:
        return self.grouped_lengths or [(length,) for length in self.lengths]

    @staticmethod
    def of(examples: Sequence[Example]) -> "StepBatch[Example]":
        return StepBatch(
            lengths=[len(example.input_ids) for example in examples],
            label_count=sum(example.label_count for example in examples),
            fetch=lambda indices: [examples[index] for index in indices],
        )


class ExampleSource(Protocol):
    """The examples of one or more sources, numbered one source after another."""

    @property
    def source_sizes(self) -> Sequence[int]:
        """How many of the examples each source has."""

    @property
    def lengths(self) -> "NDArray[np.integer[Any]]":
        """The tokens of each example."""

    @property
    def continued(self) -> "NDArray[np.bool_]":
        """Whether the next example is more of the same conversation."""

    def __len__(self) -> int: ...

    def batch(self, examples: Sequence[int], start: int = 0) -> StepBatch[Any]:
        """`start` is how many examples the run has taken before these."""
