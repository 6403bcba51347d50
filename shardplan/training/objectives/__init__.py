"""Maps the plan's objective to the code that opens its data and computes its loss."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, assert_never

import torch
from transformers import PreTrainedModel

from shardplan.data.examples import ExampleSource
from shardplan.data.preference_files import open_examples
from shardplan.runtime.parallel.context import context_group
from shardplan.runtime.parallel.ranks import Ranks
from shardplan.runtime.sharded import ShardedModel
from shardplan.runtime.tensors import TORCH_DTYPES
from shardplan.schemas.objectives import Diffusion, Dpo, Kto, Orpo, Reward, Scoring, Sft, SimPo
from shardplan.schemas.plan import Plan
from shardplan.schemas.runs import PreparedData
from shardplan.training.objectives.diffusion import DiffusionObjective
from shardplan.training.objectives.interface import TrainingObjective
from shardplan.training.objectives.noising import Noiser, open_images
from shardplan.training.objectives.preference import KtoObjective, PairObjective, RewardObjective
from shardplan.training.objectives.scoring import ScoringObjective
from shardplan.training.objectives.sft import SftObjective
from shardplan.training.objectives.tokens import TokenObjective


def open_prepared(
    plan: Plan, plan_folder: Path, prepared: Sequence[PreparedData], folder: Path, device: torch.device
) -> tuple[ExampleSource, ExampleSource | None]:
    """The examples to train on, and those to evaluate on."""
    if isinstance(plan.objective, Diffusion):
        return open_images(plan, prepared, folder, Noiser(plan, plan_folder, device))
    return open_examples(plan, prepared, folder)


def token_objective(model: PreTrainedModel, plan: Plan, ranks: Ranks) -> TokenObjective:
    objective, context = plan.objective, context_group(ranks, plan.forward)
    assert not isinstance(objective, Diffusion)
    match objective:
        case Sft():
            return SftObjective(model, plan.forward, context)
        case Scoring():
            return ScoringObjective(model, plan.forward, context)
        case Dpo() | Orpo() | SimPo():
            return PairObjective(model, plan.forward, context, objective)
        case Kto():
            return KtoObjective(model, plan.forward, context, objective)
        case Reward():
            return RewardObjective(model, plan.forward, context, objective)
        case _:
            assert_never(objective)


def objective_for(sharded: ShardedModel[Any]) -> TrainingObjective:
    plan = sharded.plan
    if isinstance(plan.objective, Diffusion):
        return DiffusionObjective(sharded.module, TORCH_DTYPES[plan.dtypes.compute])
    return token_objective(sharded.module, plan, sharded.ranks)
