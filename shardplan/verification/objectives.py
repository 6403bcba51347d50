"""For each objective: the examples that `verify` trains on, and the plain formula of their losses."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, assert_never

import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

from shardplan.data.examples import IGNORED, Example, StepBatch
from shardplan.models.inspection.shrink import TOKENS
from shardplan.schemas.objectives import Diffusion, Dpo, Kto, Orpo, Reward, Scoring, Sft, SimPo
from shardplan.schemas.plan import Plan
from shardplan.training.objectives.diffusion import Noised
from shardplan.verification.case import MAX_LENGTH
from shardplan.verification.diffusion_case import sample_noised_steps
from shardplan.verification.preference_case import plain_logits, plain_losses, sample_steps


@dataclass(frozen=True)
class ObjectiveCase:
    steps: Sequence[StepBatch[Any]]
    plain_losses: Callable[[nn.Module, StepBatch[Any]], list[torch.Tensor]]
    """Of each example of a step, on the stock model. It shares no code with the training objective."""


def _one_by_one(
    loss: Callable[[nn.Module, Any], torch.Tensor], model: nn.Module, batch: StepBatch[Any]
) -> list[torch.Tensor]:
    return [loss(model, example) for example in batch.fetch(range(len(batch.lengths)))]


def _token_steps(data_ranks: int, sample_score: Callable[[random.Random], float | None]) -> list[StepBatch[Example]]:
    """Uneven lengths over several micro-batches; then a step that leaves ranks with no labels or no examples."""
    generator = random.Random(0)

    def example(labelled: bool = True) -> Example:
        ids = generator.choices(TOKENS, k=generator.randint(4, MAX_LENGTH))
        unlabelled = generator.randint(1, len(ids) // 2) if labelled else len(ids)
        return Example(ids, [IGNORED] * unlabelled + ids[unlabelled:], sample_score(generator))

    return [
        StepBatch.of([example() for _ in range(9 * min(data_ranks, 8))]),
        StepBatch.of([example(), example(labelled=False)]),
        StepBatch.of([example() for _ in range(3)]),
    ]


def _sample_score(outputs: int, generator: random.Random) -> float:
    return float(generator.randrange(outputs)) if outputs > 1 else generator.random()


def _sft_loss(model: nn.Module, example: Example) -> torch.Tensor:
    return cross_entropy(plain_logits(model, example)[:-1], torch.tensor(example.labels[1:]), reduction="sum")


def _scoring_loss(model: nn.Module, example: Example) -> torch.Tensor:
    scores, score = plain_logits(model, example)[-1], torch.tensor(example.score)
    return mse_loss(scores[0], score) if len(scores) == 1 else cross_entropy(scores, score.long())


def _diffusion_loss(model: nn.Module, example: Noised) -> torch.Tensor:
    dtype = next(model.parameters()).dtype

    def as_batch(tensor: torch.Tensor) -> torch.Tensor:
        return tensor[None].to(dtype) if tensor.is_floating_point() else tensor[None]

    extras = {key: as_batch(each) for key, each in example.extras.items()}
    predicted = model(as_batch(example.latents), example.timestep, as_batch(example.caption), added_cond_kwargs=extras)
    return mse_loss(predicted.sample[0].float(), example.target)


def objective_case(plan: Plan) -> ObjectiveCase:
    data_ranks = plan.layout.mesh.data_ranks
    match plan.objective:
        case Sft():
            return ObjectiveCase(_token_steps(data_ranks, lambda _: None), partial(_one_by_one, _sft_loss))
        case Scoring(outputs=outputs):
            steps = _token_steps(data_ranks, partial(_sample_score, outputs))
            return ObjectiveCase(steps, partial(_one_by_one, _scoring_loss))
        case Diffusion():
            return ObjectiveCase(sample_noised_steps(plan, data_ranks), partial(_one_by_one, _diffusion_loss))
        case Dpo() | Orpo() | SimPo() | Kto() | Reward():
            return ObjectiveCase(sample_steps(plan.objective, data_ranks), partial(plain_losses, plan.objective))
        case _:
            assert_never(plan.objective)
