"""The preferences in a token file, each of which is a run of its sequences."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shardplan.data.examples import Boundary, Example, StepBatch
from shardplan.data.preferences import Answer, Preference, batch_of, first_label, mismatched
from shardplan.data.token_files import TokenizedData, open_data
from shardplan.schemas.objectives import Kto, OnPreferences
from shardplan.schemas.plan import Plan
from shardplan.schemas.runs import PreparedData

# Data often has a prompt's answers side by side. This many later ones are searched for another prompt.
_MOST_WITH_ONE_PROMPT = 64


def ends_a_preference(boundaries: ArrayLike) -> NDArray[np.bool_]:
    return np.isin(boundaries, [Boundary.TURN, Boundary.ROW])


def shared_start(first: ArrayLike, second: ArrayLike) -> int:
    """How many tokens two sequences start with alike."""
    one, other = np.asarray(first), np.asarray(second)
    most = min(len(one), len(other))
    return int(np.append(one[:most] != other[:most], True).argmax())


@dataclass(frozen=True)
class PreferenceData:
    sequences: TokenizedData
    starts: NDArray[np.int64]
    """Each preference's first sequence, and then the number of sequences."""
    source_sizes: Sequence[int]
    lengths: NDArray[np.int64]
    mismatched_length: int | None
    """For KTO, the most tokens in a mismatched pair."""
    references: NDArray[np.float32] | None = None
    """(preferences, 2): of the chosen and the rejected answer, or of KTO's answer and its mismatched pair."""

    @classmethod
    def of(cls, sequences: TokenizedData, plan: Plan) -> "PreferenceData":
        starts = np.flatnonzero(np.concatenate(([True], ends_a_preference(sequences.boundaries))))
        sizes = np.diff(starts.searchsorted(np.cumsum([0, *sequences.source_sizes])))
        lengths = np.add.reduceat(sequences.lengths, starts[:-1], dtype=np.int64)
        mismatched_length = plan.training.max_length if isinstance(plan.objective, Kto) else None
        return cls(sequences, starts, sizes.tolist(), lengths, mismatched_length)

    @property
    def continued(self) -> NDArray[np.bool_]:
        return np.zeros(len(self), bool)

    def __len__(self) -> int:
        return len(self.lengths)

    def _sequences_of(self, index: int) -> range:
        return range(self.starts[index], self.starts[index + 1])

    def preference(self, index: int) -> Preference:
        answers: list[list[Example]] = [[]]
        for at in self._sequences_of(index):
            stored = self.sequences.example(at)
            answers[-1].append(Example(stored.input_ids, stored.labels))
            if self.sequences.boundaries[at] == Boundary.ANSWER:
                answers.append([])
        found = Preference(tuple(Answer(tuple(each)) for each in answers), mark=stored.score or 0)
        if self.references is None:
            return found
        return found.with_references(self.references[index, : len(answers)].tolist())

    def _mismatched(self, index: int, own: Preference, max_length: int) -> Preference:
        """With the answer of the next row that has another prompt. After the last row comes the first."""

        def prompt_of(preference: Preference) -> Sequence[int]:
            first = preference.sequences[0]
            return first.input_ids[: first_label(first)]

        for later in range(index + 1, index + 1 + _MOST_WITH_ONE_PROMPT):
            if prompt_of(other := self.preference(later % len(self))) != prompt_of(own):
                break
        found = mismatched(own, other, max_length)
        return found if self.references is None else found.with_references([float(self.references[index, 1])])

    def _distinct_tokens(self, index: int) -> int:
        first, *others = map(self.sequences.input_ids, self._sequences_of(index))
        return len(first) + sum(len(each) - shared_start(first, each) for each in others)

    def batch(self, examples: Sequence[int], start: int = 0) -> StepBatch[Preference]:
        if (max_length := self.mismatched_length) is not None:
            own = list(map(self.preference, examples))
            return batch_of(own, [self._mismatched(*each, max_length) for each in zip(examples, own, strict=True)])
        return StepBatch(
            lengths=self.lengths[list(examples)].tolist(),
            label_count=len(examples),
            fetch=lambda indices: [self.preference(examples[index]) for index in indices],
            grouped_lengths=[self.sequences.lengths[self._sequences_of(each)].tolist() for each in examples],
            distinct_tokens=list(map(self._distinct_tokens, examples)),
        )

    def with_references(self, references: NDArray[np.float32]) -> "PreferenceData":
        return replace(self, references=references)


def open_examples(
    plan: Plan, tokens: Sequence[PreparedData], folder: Path
) -> tuple[TokenizedData, TokenizedData | None] | tuple[PreferenceData, PreferenceData | None]:
    """What the plan's objective takes as examples: those to train on, and those to evaluate on."""
    trained, held_out = open_data(plan, tokens, folder)
    if not isinstance(plan.objective, OnPreferences):
        return trained, held_out
    return PreferenceData.of(trained, plan), PreferenceData.of(held_out, plan) if held_out else None
