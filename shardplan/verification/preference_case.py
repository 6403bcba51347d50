"""The preferences that `verify` trains on, and each objective's loss as its paper writes it."""

import random
from collections.abc import Callable, Sequence
from typing import assert_never

import torch
from torch import nn

from shardplan.data.examples import IGNORED, Example, StepBatch
from shardplan.data.preferences import Answer, Preference, batch_of, mismatched
from shardplan.models.inspection.shrink import TOKENS
from shardplan.schemas.objectives import Dpo, Kto, OnPairs, OnPreferences, Orpo, Reward, SimPo
from shardplan.verification.case import MAX_LENGTH

Steps = Sequence[StepBatch[Preference]]
Measure = Callable[[StepBatch[Preference]], torch.Tensor]
"""Gives (examples, 2): the log-probabilities of both answers, or of KTO's answer and its mismatched pair."""


def all_of(batch: StepBatch[Preference] | None) -> Sequence[Preference]:
    return batch.fetch(range(len(batch.lengths))) if batch else ()


def sample_steps(objective: OnPreferences, data_ranks: int) -> Steps:
    """Uneven lengths over several micro-batches; then steps that leave ranks with no example."""
    generator = random.Random(0)

    def sequence(prompt: list[int], most: int) -> Example:
        answer = generator.choices(TOKENS, k=generator.randint(1, most - len(prompt)))
        return Example(prompt + answer, [IGNORED] * len(prompt) + answer)

    def preference(number: int) -> Preference:
        prompt = generator.choices(TOKENS, k=generator.randint(1, MAX_LENGTH // 2 - 1))
        answers = [Answer((sequence(prompt, MAX_LENGTH),)) for _ in range(2)]
        if number % 4 == 2 and not isinstance(objective, Reward):  # as from a template that rewrites earlier turns
            answers[0] = Answer((sequence(prompt, MAX_LENGTH // 2), sequence(prompt, MAX_LENGTH // 2)))
        if isinstance(objective, Kto):
            return Preference(tuple(answers[:1]), mark=number % 3 != 1)
        return Preference(tuple(answers), mark=generator.random() if isinstance(objective, Reward) else 0)

    def step(count: int) -> StepBatch[Preference]:
        own = list(map(preference, range(count)))
        if not isinstance(objective, Kto):
            return batch_of(own)
        return batch_of(own, [mismatched(each, preference(0), MAX_LENGTH) for each in own])

    return [step(5 * min(data_ranks, 8)), step(1), step(3)]


def with_references(steps: Steps, measure: Measure) -> Steps:
    """They are lowered at random. Equal to the model's own, they would make each log-ratio and KTO's baseline 0."""
    generator = torch.Generator().manual_seed(0)

    def referenced(batch: StepBatch[Preference]) -> StepBatch[Preference]:
        values = (measure(batch) - 4 * torch.rand(len(batch.lengths), 2, generator=generator)).tolist()
        own = zip(all_of(batch), values, strict=True)
        others = zip(all_of(batch.mismatched), values, strict=False)
        return batch_of(
            [each.with_references(row[: len(each.answers)]) for each, row in own],
            [each.with_references(row[1:]) for each, row in others],
        )

    return list(map(referenced, steps))


def plain_logits(model: nn.Module, sequence: Example) -> torch.Tensor:
    logits: torch.Tensor = model(input_ids=torch.tensor([sequence.input_ids]), use_cache=False).logits[0].float()
    return logits


def _log_prob(model: nn.Module, answer: Answer) -> torch.Tensor:
    losses = (
        nn.functional.cross_entropy(plain_logits(model, each)[:-1], torch.tensor(each.labels[1:]), reduction="sum")
        for each in answer.sequences
    )
    return -torch.stack(list(losses)).sum()


@torch.no_grad()
def plain_log_probs(model: nn.Module, batch: StepBatch[Preference]) -> torch.Tensor:
    rows = [list(each.answers) for each in all_of(batch)]
    for row, other in zip(rows, all_of(batch.mismatched), strict=False):
        row += other.answers
    return torch.tensor([[_log_prob(model, answer).item() for answer in row] for row in rows])


def _log_sigmoid(value: torch.Tensor) -> torch.Tensor:
    return value.double().sigmoid().log().float()


def _pair_loss(objective: OnPairs, model: nn.Module, pair: Preference) -> torch.Tensor:
    chosen, rejected = pair.answers
    if isinstance(objective, Reward):
        high, low = (plain_logits(model, each.sequences[0])[-1, 0] for each in pair.answers)
        return -_log_sigmoid(high - low - pair.mark) + objective.center_weight * (high + low) ** 2
    won, lost = _log_prob(model, chosen), _log_prob(model, rejected)
    mean_won, mean_lost = won / chosen.label_count, lost / rejected.label_count
    match objective:
        case Dpo(beta=beta, label_smoothing=flipped):
            gained, given_up = won - chosen.reference, lost - rejected.reference
            if objective.length_normalized:
                gained, given_up = gained / chosen.label_count, given_up / rejected.label_count
            lead = gained - given_up
            sigmoid = -(1 - flipped) * _log_sigmoid(beta * lead) - flipped * _log_sigmoid(-beta * lead)
            loss = (lead - 1 / (2 * beta)) ** 2 if objective.loss == "ipo" else sigmoid
            return loss - objective.sft_weight * mean_won
        case Orpo():
            odds_won, odds_lost = (each.exp() / (1 - each.exp()) for each in (mean_won, mean_lost))
            return -mean_won - objective.beta * _log_sigmoid((odds_won / odds_lost).log())
        case SimPo():
            return -_log_sigmoid(objective.beta * mean_won - objective.beta * mean_lost - objective.gamma)
        case _:
            assert_never(objective)


def _kto_losses(objective: Kto, model: nn.Module, batch: StepBatch[Preference]) -> list[torch.Tensor]:
    def log_ratio(each: Preference) -> torch.Tensor:
        return _log_prob(model, each.answers[0]) - each.answers[0].reference

    with torch.no_grad():
        baseline = max(sum(log_ratio(each).item() for each in all_of(batch.mismatched)) / len(batch.lengths), 0)
    return [
        objective.desirable_weight * (1 - (objective.beta * (log_ratio(each) - baseline)).sigmoid())
        if each.mark
        else objective.undesirable_weight * (1 - (objective.beta * (baseline - log_ratio(each))).sigmoid())
        for each in all_of(batch)
    ]


def plain_losses(objective: OnPreferences, model: nn.Module, batch: StepBatch[Preference]) -> list[torch.Tensor]:
    if isinstance(objective, Kto):
        return _kto_losses(objective, model, batch)
    return [_pair_loss(objective, model, each) for each in all_of(batch)]
