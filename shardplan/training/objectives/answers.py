"""The base of the preference objectives. It runs a micro-batch's answers, and gives one number for each."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import torch

from shardplan.data.preference_files import shared_start
from shardplan.data.preferences import Preference
from shardplan.training.micro_batch import AnswerTable, MicroBatch, collate, with_shared_starts
from shardplan.training.model_outputs import ModelOutputs
from shardplan.training.objectives.interface import Losses
from shardplan.training.objectives.tokens import TokenObjective


class Judgement(NamedTuple):
    losses: torch.Tensor
    """Of each preference."""
    rewards: torch.Tensor
    """(preferences, 2): of the desirable and of the undesirable answer. NaN where there is none."""


def _table(preferences: Sequence[Preference], answers_each: int) -> AnswerTable:
    def by_answer(values: Sequence[float]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.float32).view(len(preferences), answers_each)

    answers = [answer for preference in preferences for answer in preference.answers]
    return AnswerTable(
        sequence_counts=tuple(len(answer.sequences) for answer in answers),
        label_counts=by_answer([answer.label_count for answer in answers]),
        references=by_answer([answer.reference for answer in answers]),
        marks=torch.tensor([preference.mark for preference in preferences], dtype=torch.float32),
    )


def _starts_shared(preferences: Sequence[Preference]) -> list[tuple[int, int]]:
    """For each sequence, its preference's first one, and how many of that one's tokens it starts with."""
    groups = [preference.sequences for preference in preferences]
    firsts = accumulate(map(len, groups), initial=0)
    return [
        (first, shared_start(group[0].input_ids, sequence.input_ids) if at else 0)
        for first, group in zip(firsts, groups, strict=False)
        for at, sequence in enumerate(group)
    ]


def _log_ratios(log_probs: torch.Tensor, table: AnswerTable) -> Judgement:
    return Judgement(log_probs[:, 0], (log_probs - table.references).expand(-1, 2))


class AnswerObjective(TokenObjective):
    """The model's call gives each target's value. The loss is taken from their sums, once the call has ended."""

    answers_each = 2
    _only_measures = False

    @abstractmethod
    def judge(self, values: torch.Tensor, table: AnswerTable) -> Judgement:
        """`values` is (preferences, answers)."""

    def loss(self, outputs: ModelOutputs) -> torch.Tensor:
        return outputs.target_log_probs()

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """In place of rewards, it then gives each answer's log-probability less its reference."""
        self._only_measures = True
        try:
            yield
        finally:
            self._only_measures = False

    def whole_row(self, examples: Sequence[Preference]) -> MicroBatch:
        sequences = [sequence for preference in examples for sequence in preference.sequences]
        batch = collate(sequences, self.targets, self._forward.is_packed)
        if self._forward.shares_prompts and examples:
            batch = with_shared_starts(batch, _starts_shared(examples))
        return replace(batch, answers=_table(examples, self.answers_each))

    def _by_answer(self, by_target: torch.Tensor, batch: MicroBatch, table: AnswerTable) -> torch.Tensor:
        if not table.sequence_counts:  # a filler, whose backward pass must still run
            return by_target.view(0, self.answers_each)
        counts = iter(batch.target_counts)
        by_answer = by_target.split([sum(next(counts) for _ in range(each)) for each in table.sequence_counts])
        own = torch.stack([each.sum() for each in by_answer]).view(-1, self.answers_each)
        # The other ranks' parts are constants here. Each rank takes the gradient of its own.
        return self._context.total(own) + (own - own.detach()) if self._context else own

    def losses(self, batch: MicroBatch, with_router_logits: bool = False) -> Losses:
        assert batch.answers is not None
        found = super().losses(batch, with_router_logits)
        judge = _log_ratios if self._only_measures else self.judge
        losses, rewards = judge(self._by_answer(found.summed, batch, batch.answers), batch.answers)
        summed = losses.sum()
        if self._context and self._context.rank:  # the first rank has the same values, and they count once
            return Losses(summed - summed.detach(), found.router_logits)
        return Losses(summed, found.router_logits, rewards.detach())
