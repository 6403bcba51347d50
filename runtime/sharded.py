"""A model with a plan applied: what a training loop needs from it."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Generic, NamedTuple

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel
from typing_extensions import TypeVar

from shardplan.runtime.compat.torch import local
from shardplan.runtime.optimizers import ShardOptimizer
from shardplan.runtime.parallel.grad_norm import clip_held_gradients
from shardplan.runtime.parallel.pipeline import sum_between_ends
from shardplan.runtime.parallel.ranks import Ranks
from shardplan.runtime.parallel.stages import Stage
from shardplan.runtime.schedule import rate_factor
from shardplan.runtime.tensors import parameters_by_name
from shardplan.runtime.weights.random_init import seed_for
from shardplan.schemas.mesh import DATA_AXES, Axis
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.layout import PlannedParameter, Unit
from shardplan.schemas.plan.training import Steps
from shardplan.schemas.runs import BaseWeights

AnyModule = TypeVar("AnyModule", bound=nn.Module, default=PreTrainedModel)


class LocalStage(NamedTuple):
    """One of a rank's pipeline stages or, without a pipeline, the whole model."""

    module: Stage | None
    units: Mapping[Unit, FSDPModule]
    """Those that reduce gradients."""

    def prepare_backward(self, last: bool) -> None:
        for unit, wrapped in self.units.items():
            if unit.defer_reduction:
                wrapped.set_requires_gradient_sync(last, recurse=False)
                wrapped.set_reshard_after_backward(last, recurse=False)
            else:
                wrapped.set_requires_all_reduce(last, recurse=False)


class ShardedModel(Generic[AnyModule]):
    """Gradients are summed over ranks and micro-batches, so divide each loss by the step's global label count."""

    def __init__(
        self,
        module: AnyModule,
        plan: Plan,
        ranks: Ranks,
        stages: Mapping[int, LocalStage],
        base_weights: BaseWeights | None = None,
    ) -> None:
        self.module, self.plan, self.ranks, self.stages = module, plan, ranks, stages
        self.base_weights = base_weights
        # Taken before any forward pass: after one, the module may expose all-gathered copies instead.
        live = parameters_by_name(module)
        self._planned = plan.layout.local_parameters(ranks.coordinates)
        self.parameters = {planned.name: live[planned.name] for planned in self._planned}
        self.trainable = {name: each for name, each in self.parameters.items() if each.requires_grad}
        self.optimizer = ShardOptimizer(self.trainable, plan, ranks)
        self._has_summed = False

    @cached_property
    def first_trained_stage(self) -> int:
        stages = self.plan.layout.stages_by_parameter()
        return min((min(stages[each.name]) for each in self.plan.layout.parameters if each.trainable), default=0)

    def begin_step(self, step: int, steps: int | None = None) -> float:
        """Seeds dropout and sets the scheduled learning rate, which it returns. Steps count from 1.

        `steps` is the length of the run, where the plan has epochs in its place.
        """
        training = self.plan.training
        if steps is None and isinstance(training.length, Steps):
            steps = training.length.steps
        if steps is None and (training.schedule.name != "constant" or training.schedule.warmup_ratio):
            raise ValueError("the schedule needs the length of the run: set train.steps, or pass `steps`")
        # Seeded by step, so that a resumed run has the same masks. The ranks of a tensor group share theirs.
        others = (self.ranks.coordinates[axis] for axis in self.ranks.mesh.active((Axis.CONTEXT, Axis.PIPELINE)))
        torch.manual_seed(seed_for(training.seed, step, self.ranks.data_rank, *others))
        rate = training.learning_rate * rate_factor(training, step, steps)
        self.optimizer.set_learning_rate(rate)
        return rate

    def share(self, examples: int) -> slice:
        """This rank's part of a batch of that many examples, for indexing a list or a tensor."""
        rank, ranks = self.ranks.data_rank, self.ranks.data_ranks
        return slice(examples * rank // ranks, examples * (rank + 1) // ranks)

    def total(self, value: torch.Tensor | float) -> float:
        """A collective: the sum over the ranks that see different examples, such as of a label count or a loss."""
        summed = torch.as_tensor(value, dtype=torch.float64).detach().to(self.ranks.device, copy=True)
        self.ranks.sum_over(summed, DATA_AXES)
        return summed.item()

    def reshard(self) -> None:
        """Frees the all-gathered weights that a forward pass with no backward pass leaves, before they go stale."""
        for stage in self.stages.values():
            for wrapped in stage.units.values():
                wrapped.reshard()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """No dropout and no gradients. Every rank must still run the same number of forward passes."""
        modes = {module: module.training for module in self.module.modules()}
        self.module.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            for module, mode in modes.items():
                module.training = mode
            self.reshard()

    @contextmanager
    def micro_batch(self, last: bool = True) -> Iterator[None]:
        """Wraps one forward and backward pass. For gradient accumulation, pass `last=False` in all but the last."""
        if self._has_summed:
            self._undo_sums()
        for stage in self.stages.values():
            stage.prepare_backward(last)
        yield
        if last:
            self._sum_remaining_gradients()

    @torch.no_grad()
    def _sum_remaining_gradients(self) -> None:
        """All-reduces what FSDP does not: weights outside the units, partial sums under TP, and ties between stages."""
        buckets: dict[tuple[Axis, ...], list[torch.Tensor]] = defaultdict(list)
        for planned in self._planned:
            if planned.trainable and (planned.summed_over or planned.unit is None):
                gradient = local(_placed_gradient(self.parameters[planned.name]))
                if Axis.PIPELINE in planned.summed_over:
                    sum_between_ends(gradient, self.ranks)
                buckets[_within_stage(planned.summed_over)].append(gradient)
        buckets.pop((), None)
        for axes, parts in buckets.items():
            flat = torch.cat([part.reshape(-1).to(self.ranks.device, torch.float32) for part in parts])
            self.ranks.sum_over(flat, axes)
            for part, total in zip(parts, flat.split([part.numel() for part in parts]), strict=True):
                part.copy_(total.view_as(part))
        self._has_summed = True

    @torch.no_grad()
    def _undo_sums(self) -> None:
        """For a micro-batch after the last: the ranks keep equal parts, so that the next sum counts each once."""
        for planned in self._planned:
            if planned.summed_over and (gradient := self.parameters[planned.name].grad) is not None:
                local(gradient).div_(_stages_with(planned) * self.ranks.mesh.size(*_within_stage(planned.summed_over)))
        self._has_summed = False

    def clip_gradients(self, max_norm: float, norm_type: float | str) -> torch.Tensor:
        """A collective: `clip_grad_norm` over all stages."""
        in_a_stage = self.ranks.mesh.devices // self.ranks.mesh.pipeline
        held = ((self.parameters[each.name], _stages_with(each) * in_a_stage) for each in self._planned)
        return clip_held_gradients(held, self.ranks.device, max_norm, norm_type)

    def step(self) -> float:
        """Clips, updates the weights and clears the gradients. Returns the norm before clipping.

        If that is not finite, on any rank, no rank updates anything.
        """
        self.reshard()
        if not self._has_summed:  # the loop went without `micro_batch`
            self._sum_remaining_gradients()
        self._has_summed = False
        clip = self.plan.training.clip
        norm = self.clip_gradients(clip.max_norm, clip.norm_type).item()
        if math.isfinite(norm):
            self.optimizer.step()
        self.optimizer.zero_grad()
        return norm


def _within_stage(axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
    return tuple(axis for axis in axes if axis != Axis.PIPELINE)


def _stages_with(trained: PlannedParameter) -> int:
    return 2 if Axis.PIPELINE in trained.summed_over else 1


def _placed_gradient(parameter: nn.Parameter) -> torch.Tensor:
    """The parameter's gradient, with the parameter's placements. Zeros if this rank has none."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    if isinstance(parameter, DTensor) and isinstance(parameter.grad, DTensor):
        parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
    return parameter.grad
