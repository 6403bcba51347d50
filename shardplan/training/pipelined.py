"""Takes a step's micro-batches through this rank's stages of a pipeline, in the schedule's order."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, assert_never

import torch
from torch.nn.functional import pad

from shardplan.runtime.compat.pipelining import Action, actions_by_rank
from shardplan.runtime.conformance import plan_mismatch
from shardplan.runtime.parallel.pipeline import Arrival, Messages
from shardplan.runtime.parallel.stages import Stage
from shardplan.runtime.sharded import ShardedModel
from shardplan.schemas.mesh import Axis
from shardplan.schemas.plan.pipeline import PipelineSchedule
from shardplan.training.micro_batch import MicroBatch
from shardplan.training.objectives.interface import Losses, TrainingObjective
from shardplan.training.objectives.tokens import TokenObjective
from shardplan.training.router_loss import routing_totals

# The routers' totals are padded to this width, since a stage without routers does not know the number of experts.
_MOST_EXPERTS = 4096

LossOf = Callable[[int, Losses, torch.Tensor | None], torch.Tensor]
"""From a micro-batch's index, losses and routers' totals, to the loss that the backward pass starts from."""
_Pass = tuple[int, int]
"""A stage and a micro-batch."""


class _Step:
    """Stages pass on the hidden states and, for the router's loss, the routers' totals. Both get gradients back."""

    def __init__(
        self, sharded: ShardedModel[Any], objective: TokenObjective, batches: Sequence[MicroBatch], loss_of: LossOf
    ) -> None:
        self._sharded, self._objective, self._batches, self._loss_of = sharded, objective, batches, loss_of
        plan, is_training = sharded.plan, torch.is_grad_enabled()
        assert plan.layout.pipeline is not None
        self.stages = len(plan.layout.pipeline.stages)
        self._router = plan.training.router_loss if is_training else None
        self._first_trained = sharded.first_trained_stage if is_training else self.stages
        self.messages = Messages(sharded.ranks)
        self._arriving: dict[_Pass, Arrival] = {}
        self._inputs: dict[_Pass, Sequence[torch.Tensor]] = {}
        self._outputs: dict[_Pass, Sequence[torch.Tensor]] = {}
        with objective.kernels_for(batches[0]):
            blank = self._module(min(sharded.stages)).blank_hidden_states(partial(objective.losses, batches[0]))
        self._token_shape, self._dtype = blank.shape[2:], blank.dtype

    def _module(self, stage: int) -> Stage:
        module = self._sharded.stages[stage].module
        assert module is not None
        return module

    def _buffers(self, batch: MicroBatch) -> list[torch.Tensor]:
        device = self._sharded.ranks.device
        hidden = torch.empty(*batch.input_ids.shape, *self._token_shape, dtype=self._dtype, device=device)
        return [hidden, torch.empty(2, _MOST_EXPERTS, device=device)] if self._router else [hidden]

    def _totals(
        self, earlier: Sequence[torch.Tensor], router_logits: Sequence[torch.Tensor], batch: MicroBatch
    ) -> torch.Tensor | None:
        if self._router is None:
            return None
        totals = earlier[0] if earlier else torch.zeros(2, _MOST_EXPERTS, device=self._sharded.ranks.device)
        if not router_logits:
            return totals
        own = routing_totals(router_logits, batch.real, self._router.top_k)
        if own.shape[1] > _MOST_EXPERTS:
            raise plan_mismatch(f"a pipeline takes the router's loss over at most {_MOST_EXPERTS} experts")
        return totals + pad(own, (0, _MOST_EXPERTS - own.shape[1]))

    def _forward(self, stage: int, index: int) -> None:
        batch = self._batches[index]
        inputs = self._arriving.pop((stage, index)).tensors() if stage else ()
        if stage > self._first_trained:
            self._inputs[stage, index] = [each.requires_grad_() for each in inputs]
        call_model = partial(self._objective.losses, batch, self._router is not None)
        with torch.set_grad_enabled(stage >= self._first_trained), self._objective.kernels_for(batch):
            output = self._module(stage)(inputs[0] if inputs else None, call_model)
            totals = self._totals(inputs[1:], output.router_logits, batch)
            if output.hidden is None:
                outputs = [self._loss_of(index, output.result, totals)]
            else:
                outputs = [output.hidden.to(self._dtype), *([] if totals is None else [totals])]
        if output.hidden is not None or stage >= self._first_trained:
            self._outputs[stage, index] = outputs

    def _backward(self, stage: int, index: int) -> None:
        outputs = self._outputs.pop((stage, index))
        gradients = [None] if stage == self.stages - 1 else self._arriving.pop((stage, index)).tensors()
        self._sharded.stages[stage].prepare_backward(last=index == len(self._batches) - 1)
        pairs = [
            (output, gradient) for output, gradient in zip(outputs, gradients, strict=True) if output.requires_grad
        ]
        with self._objective.kernels_for(self._batches[index]):
            torch.autograd.backward([output for output, _ in pairs], [gradient for _, gradient in pairs])

    def _send_forward(self, stage: int, index: int) -> None:
        self.messages.send(self._outputs[stage, index], stage + 1)
        if stage < self._first_trained:
            del self._outputs[stage, index]

    def _send_backward(self, stage: int, index: int) -> None:
        inputs = self._inputs.pop((stage, index))
        self.messages.send([torch.zeros_like(each) if each.grad is None else each.grad for each in inputs], stage - 1)

    def _receive(self, stage: int, index: int, from_stage: int) -> None:
        self._arriving[stage, index] = self.messages.receive(self._buffers(self._batches[index]), from_stage)

    def run(self, action: Action) -> None:
        """The backward pass ends at the first stage that trains anything."""
        work, stage, index = action
        match work:
            case "receive_forward":
                self._receive(stage, index, from_stage=stage - 1)
            case "forward":
                self._forward(stage, index)
            case "send_forward":
                self._send_forward(stage, index)
            case "receive_backward":
                if stage >= self._first_trained:
                    self._receive(stage, index, from_stage=stage + 1)
            case "backward":
                if stage >= self._first_trained:
                    self._backward(stage, index)
            case "send_backward":
                if stage > self._first_trained:
                    self._send_backward(stage, index)
            case _:
                assert_never(work)


def run_pipeline(
    sharded: ShardedModel[Any], objective: TrainingObjective, batches: Sequence[MicroBatch], loss_of: LossOf
) -> None:
    """A collective. Only the last stage calls `loss_of`. Without gradients, there are only forward passes."""
    assert isinstance(objective, TokenObjective)  # only a language model compiles with a pipeline
    step, ranks = _Step(sharded, objective, batches, loss_of), sharded.ranks
    schedule = PipelineSchedule(ranks.mesh.pipeline, step.stages // ranks.mesh.pipeline, len(batches))
    for action in actions_by_rank(schedule, torch.is_grad_enabled())[ranks.coordinates[Axis.PIPELINE]]:
        step.run(action)
    step.messages.finish()
