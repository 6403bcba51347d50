"""Runs a case through the runtime and the training step, exactly as `shardplan run` would."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from shardplan.data.examples import StepBatch
from shardplan.runtime.adapters.scheme import Tensors
from shardplan.runtime.apply import apply_plan
from shardplan.runtime.compat.torch import local, whole
from shardplan.runtime.parallel.control import from_every_rank
from shardplan.runtime.parallel.ranks import Ranks
from shardplan.runtime.sharded import ShardedModel
from shardplan.runtime.weights.random_init import random_shard
from shardplan.schemas.objectives import WithReference
from shardplan.schemas.origins import Normal
from shardplan.schemas.plan import Plan
from shardplan.training.kernels.flash_versions import flash_attention
from shardplan.training.objectives import objective_for
from shardplan.training.objectives.answers import AnswerObjective
from shardplan.training.reference import reference_log_probs
from shardplan.training.step import accumulate_gradients
from shardplan.verification.preference_case import with_references
from shardplan.verification.trace import NORM_TYPES, Trace


@torch.no_grad()
def _move_adapters_off_zero(sharded: ShardedModel) -> None:
    """While one LoRA factor is zero, the other has no gradient to compare."""
    layout = sharded.plan.layout
    for planned in (each for each in layout.local_parameters(sharded.ranks.coordinates) if not each.origin.base_name):
        box = planned.box(layout.mesh, sharded.ranks.coordinates)
        shard = local(sharded.parameters[planned.name])
        noise = random_shard(Normal(std=0.05), planned.name, planned.shape, box, seed=1)
        shard.add_(noise.view_as(shard).to(shard.device))


def gathered(tensors: Mapping[str, torch.Tensor | None], ranks: Ranks) -> Tensors:
    """A collective. The whole tensors, of every pipeline stage."""
    own = {name: whole(each, ranks.device).to("cpu", copy=True) for name, each in tensors.items() if each is not None}
    if ranks.mesh.pipeline == 1:
        return own
    merged: dict[str, torch.Tensor] = {}
    for of_rank in from_every_rank(lambda: own):
        for name, tensor in of_rank.items():
            # Both ends have a tied weight. Where their copies differ, no comparison may pass.
            merged[name] = tensor.where(merged.get(name, tensor) == tensor, torch.nan)
    return merged


def run_sharded(plan: Plan, folder: Path, steps: Sequence[StepBatch[Any]]) -> Trace:
    """A collective."""
    sharded = apply_plan(plan, folder)
    _move_adapters_off_zero(sharded)
    ranks, objective = sharded.ranks, objective_for(sharded)
    trace = Trace(start=gathered(sharded.trainable, ranks))
    if isinstance(plan.objective, WithReference):
        assert isinstance(objective, AnswerObjective)
        with flash_attention(plan.forward.flash_version):
            steps = with_references(steps, partial(reference_log_probs, sharded, objective))
    for batch in steps:
        with flash_attention(plan.forward.flash_version):
            loss = accumulate_gradients(sharded, objective, batch).sum().item()
        trace.gradients.append(gathered({name: each.grad for name, each in sharded.trainable.items()}, ranks))
        norms = {f"{order}-norm": sharded.clip_gradients(0, order).item() for order in NORM_TYPES}
        trace.numbers.append({"loss": loss, **norms})
        sharded.step()
    trace.end = gathered(sharded.trainable, ranks)
    return trace
