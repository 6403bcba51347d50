"""Compares the job's optimizer, on the layout, with torch's own on whole fp32 tensors.

Both get the same random gradients. With the model's, Adam would turn the rounding in a zero gradient into a full step.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import assert_never

import torch
import torch.distributed as dist

from shardplan.runtime.adapters.scheme import Tensors
from shardplan.runtime.apply import apply_plan
from shardplan.runtime.compat.torch import like, local
from shardplan.runtime.quiet import quietly
from shardplan.runtime.weights.random_init import random_shard
from shardplan.schemas.names import generalize
from shardplan.schemas.optimizers import AdamW, AdamW8bit, Muon, Optimizer, ParameterGroup, Sgd
from shardplan.schemas.origins import Normal
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.layout import Box, PlannedParameter
from shardplan.schemas.plan.training import Training
from shardplan.verification.compare import TOLERANCE, Difference, relative_error
from shardplan.verification.sharded_run import gathered

_STEPS = 3
# Large, so that an update stands out from the rounding of its weight.
_RATE = 0.25
# 8-bit state, bf16 state and Muon's iterations in bf16 are each off by 1 or 2%.
_ROUNDED_TOLERANCE = 0.05
# The share of a weight's size by which storing it may move it, over all steps.
_WEIGHT_ROUNDING = {"fp32": 1e-6, "bf16": 2**-7}


def depends_on_shards(plan: Plan) -> bool:
    """Plain AdamW and SGD treat each element alike, which the comparison of gradients and updates already covers."""
    optimizer = plan.training.optimizer
    return not isinstance(optimizer, AdamW | Sgd) or bool(optimizer.groups) or plan.dtypes.storage != "fp32"


def with_optimizer_of(plan: Plan, case: Plan) -> Plan:
    """Each weight of the miniature joins the group of the model's weight with its name, whatever its size."""
    group_of = {name: index for index, group in enumerate(plan.parameter_groups) for name in group.parameters}
    group_of_kind = {generalize(name): index for name, index in group_of.items()}
    members: dict[int | None, list[str]] = {}
    for name in (each.name for each in case.layout.parameters if each.trainable):
        members.setdefault(group_of.get(name, group_of_kind.get(generalize(name))), []).append(name)
    unknown = ParameterGroup(weight_decay=0.0, plain_adamw=True, parameters=())
    groups = []
    for index, names in members.items():
        group = unknown if index is None else plan.parameter_groups[index]
        groups.append(ParameterGroup(**group.fields_except("parameters"), parameters=tuple(names)))
    training = Training(**case.training.fields_except("optimizer"), optimizer=plan.training.optimizer)
    return Plan(**case.fields_except("training", "parameter_groups"), training=training, parameter_groups=tuple(groups))


def _gradient(planned: PlannedParameter, box: Box, step: int) -> torch.Tensor:
    """Its values are exact in bf16."""
    return random_shard(Normal(std=1.0), planned.name, planned.shape, box, seed=step).bfloat16().float()


def _torch_optimizer(weights: list[torch.Tensor], rule: Optimizer, lr: float, decay: float) -> torch.optim.Optimizer:
    match rule:
        case AdamW() | AdamW8bit():
            return torch.optim.AdamW(weights, lr, rule.betas, rule.eps, decay)
        case Muon():
            return torch.optim.Muon(
                weights, lr, decay, rule.momentum, rule.nesterov, ns_steps=rule.ns_steps, adjust_lr_fn="match_rms_adamw"
            )
        case Sgd():
            return torch.optim.SGD(weights, lr, rule.momentum, weight_decay=decay)
        case _:
            assert_never(rule)


def _rate_ratio(rule: Optimizer, group: ParameterGroup, shape: tuple[int, ...]) -> float:
    """torch's Muon has no spectral scaling. This turns its own into that."""
    if not isinstance(rule, Muon) or rule.scaling == "adamw":
        return 1.0
    outputs, inputs = reversed(shape[-2:]) if group.transposed else shape[-2:]
    return math.sqrt(outputs / inputs) / (0.2 * math.sqrt(max(outputs, inputs)))


def _plainly_updated(
    planned: PlannedParameter, start: torch.Tensor, group: ParameterGroup, rule: Optimizer
) -> torch.Tensor:
    def apart(tensor: torch.Tensor) -> list[torch.Tensor]:
        """torch's Muon takes each expert as a matrix of its own."""
        return list(tensor.unbind()) if tensor.ndim == 3 and isinstance(rule, Muon) else [tensor]

    weight = start.clone()
    parts = apart(weight)
    ratio = _rate_ratio(rule, group, planned.shape)
    optimizer = _torch_optimizer(parts, rule, _RATE * group.lr_ratio * ratio, group.weight_decay / ratio)
    for step in range(_STEPS):
        gradient = _gradient(planned, tuple(map(range, planned.shape)), step)
        for part, own in zip(parts, apart(gradient), strict=True):
            part.grad = own
        optimizer.step()
    return weight


def _differences(plan: Plan, start: Tensors, end: Tensors) -> Iterator[Difference]:
    planned = {each.name: each for each in plan.layout.parameters}
    for group in plan.parameter_groups:
        rule = group.updated_by(plan.training.optimizer)
        for name in group.parameters:
            before, dtype = start[name].float(), planned[name].dtype
            expected = _plainly_updated(planned[name], before, group, rule)
            limit = TOLERANCE if isinstance(rule, AdamW | Sgd) and dtype == "fp32" else _ROUNDED_TOLERANCE
            floor = before.norm().item() * _WEIGHT_ROUNDING[dtype] / limit
            error = relative_error(end[name] - before, expected - before, floor)
            yield Difference(name=name, quantity="optimizer", error=error, limit=limit)


def compare_optimizer(plan: Plan, folder: Path) -> list[Difference] | None:
    """A collective. Only the first rank runs the reference, and only it gets a result."""
    with quietly():
        sharded = apply_plan(plan, folder)
    start = gathered(sharded.trainable, sharded.ranks)
    sharded.optimizer.set_learning_rate(_RATE)
    for step in range(_STEPS):
        for shard in sharded.optimizer.shards.values():
            weight = local(shard.parameter)
            gradient = _gradient(shard.planned, shard.box, step).view_as(weight).to(weight)
            shard.parameter.grad = like(shard.parameter, gradient)
        sharded.optimizer.step()
    end = gathered(sharded.trainable, sharded.ranks)
    return list(_differences(plan, start, end)) if dist.get_rank() == 0 else None
