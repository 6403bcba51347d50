"""What the preference objectives take as one example: two answers to a prompt, or for KTO one that has a label."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from shardplan.data.examples import IGNORED, Boundary, Example, StepBatch


@dataclass(frozen=True)
class Answer:
    sequences: tuple[Example, ...]
    """Each has the prompt too. There are several only if a template rewrites the answer's earlier turns."""
    reference: float = 0.0
    """The log-probability of its labels under the reference model."""

    @property
    def length(self) -> int:
        return sum(len(each.input_ids) for each in self.sequences)

    @property
    def label_count(self) -> int:
        return sum(each.label_count for each in self.sequences)

    def truncated(self, max_length: int) -> "Answer":
        """The sequences share `max_length`. Those that are left with no label are dropped."""
        kept, room = [], max_length
        for each in self.sequences:
            kept.append(Example(each.input_ids[:room], each.labels[:room]))
            room -= len(kept[-1].input_ids)
        return Answer(tuple(each for each in kept if each.label_count), self.reference)


@dataclass(frozen=True)
class Preference:
    answers: tuple[Answer, ...]
    """The chosen and the rejected one, or KTO's only one."""
    mark: float = 0.0
    """For KTO, 1 if the answer is desirable. For a reward model, the margin by which the chosen one must win."""

    @property
    def sequences(self) -> list[Example]:
        return [sequence for answer in self.answers for sequence in answer.sequences]

    def with_references(self, references: Sequence[float]) -> "Preference":
        answers = (replace(answer, reference=each) for answer, each in zip(self.answers, references, strict=True))
        return Preference(tuple(answers), self.mark)

    def stored(self) -> Iterator[tuple[Example, Boundary]]:
        """Its sequences as a token file holds them."""
        for number, answer in enumerate(self.answers, start=1):
            last = Boundary.TURN if number == len(self.answers) else Boundary.ANSWER
            boundaries = [*[Boundary.NONE] * (len(answer.sequences) - 1), last]
            yield from zip((replace(each, mark=self.mark) for each in answer.sequences), boundaries, strict=True)


def first_label(sequence: Example) -> int:
    """The length of its prompt. The first token is never predicted."""
    return next(at for at, label in enumerate(sequence.labels) if at and label != IGNORED)


def mismatched(prompted: Preference, answered: Preference, max_length: int) -> Preference:
    """The first one's prompt with the other's answer, from which KTO estimates how far the model has moved."""
    prompt, answer = prompted.sequences[0], answered.sequences[0]
    end, start = first_label(prompt), first_label(answer)
    joined = Example([*prompt.input_ids[:end], *answer.input_ids[start:]], [*[IGNORED] * end, *answer.labels[start:]])
    return Preference((Answer((joined,)).truncated(max_length),))


def batch_of(preferences: Sequence[Preference], others: Sequence[Preference] = ()) -> StepBatch[Preference]:
    """`others` are KTO's mismatched pairs."""
    lengths = [[len(each.input_ids) for each in preference.sequences] for preference in preferences]
    return StepBatch(
        lengths=list(map(sum, lengths)),
        label_count=len(preferences),
        fetch=lambda indices: [preferences[index] for index in indices],
        grouped_lengths=lengths,
        mismatched=batch_of(others) if others else None,
    )


def sample_preference(sequence: Example, answers: int) -> Preference:
    """For runs that need only the shapes. The answers start differently, so that they share nothing."""
    ids = sequence.input_ids
    return Preference(tuple(Answer((Example([side, *ids[1:]], sequence.labels),)) for side in range(answers)))
