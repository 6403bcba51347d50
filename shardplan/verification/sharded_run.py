"""Runs a case through the runtime and the training step, exactly as `shardplan run` would."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from shardplan.runtime.apply import apply_plan
from shardplan.runtime.draws import draw_part
from shardplan.runtime.grad_norm import clip_grad_norm
from shardplan.runtime.sharded import ShardedModel
from shardplan.runtime.tensors import local, whole
from shardplan.schemas.layout import Normal
from shardplan.schemas.plan import Plan
from shardplan.training.examples import Example
from shardplan.training.forward import LossForward
from shardplan.training.step import StepBatch, accumulate_gradients
from shardplan.verification.trace import NORM_TYPES, Tensors, Trace


@torch.no_grad()
def _move_adapters_off_zero(sharded: ShardedModel) -> None:
    """While one LoRA factor is zero, the other has no gradient to compare."""
    layout = sharded.plan.layout
    for planned in (each for each in layout.parameters if not isinstance(each.origin, str)):
        box = planned.box(layout.mesh, sharded.ranks.coordinates)
        part = local(sharded.parameters[planned.name])
        part.add_(draw_part(Normal(std=0.05), planned.name, planned.shape, box, seed=1).view_as(part).to(part.device))


def _gathered(tensors: Mapping[str, torch.Tensor | None], device: torch.device) -> Tensors:
    return {name: whole(each, device).to("cpu", copy=True) for name, each in tensors.items() if each is not None}


def run_sharded(plan: Plan, folder: Path, steps: Sequence[Sequence[Example]]) -> Trace:
    """A collective."""
    sharded = apply_plan(plan, folder)
    _move_adapters_off_zero(sharded)
    forward, device = LossForward(sharded.module, plan.forward), sharded.ranks.device
    trace = Trace(start=_gathered(sharded.trainable, device))
    for examples in steps:
        loss = accumulate_gradients(sharded, forward, StepBatch.of(examples)).sum().item()
        trace.gradients.append(_gathered({name: each.grad for name, each in sharded.trainable.items()}, device))
        norms = {f"{order}-norm": clip_grad_norm(sharded.trainable.values(), 0, order).item() for order in NORM_TYPES}
        trace.numbers.append({"loss": loss, **norms})
        sharded.step()
    trace.end = _gathered(sharded.trainable, device)
    return trace
