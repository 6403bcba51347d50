"""Computes a micro-batch's loss in the way that the plan names."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from transformers import AttentionInterface, PreTrainedModel

from shardplan.data.examples import Example
from shardplan.runtime.compat.transformers import forget_longest_example, swap_attention
from shardplan.runtime.conformance import plan_mismatch
from shardplan.schemas.plan.forward import ChunkedLoss, Forward, ScoreLoss
from shardplan.training.kernels.attention import PackedAttention
from shardplan.training.kernels.cross_entropy import chunked_cross_entropy, transform_logits
from shardplan.training.micro_batch import MicroBatch, collate

_PACKED = "shardplan_packed"
# Returned in place of logits. What the model makes of them shows whether the plan has its scale and cap right.
_STAND_IN_LOGITS = (-40.0, -3.0, 0.5, 8.0, 100.0)


class Losses(NamedTuple):
    tokens: torch.Tensor
    """Summed over the labelled tokens."""
    router_logits: tuple[torch.Tensor, ...]


class LossForward:
    """While it is entered, calling the model gives a loss. Outside, the model is as transformers made it."""

    def __init__(self, model: PreTrainedModel, settings: Forward) -> None:
        self._model, self._settings = model, settings
        self._attention = PackedAttention(settings.attention)
        self._head_loss = torch.zeros(())
        self._is_transform_confirmed = False

    def collate(self, examples: Sequence[Example], device: torch.device) -> MicroBatch:
        return collate(examples, self._settings.batching == "packed", device)

    @contextmanager
    def __call__(self, batch: MicroBatch, with_router_logits: bool = False) -> Iterator[Losses]:
        """Run the backward pass inside: with activation checkpointing, it repeats parts of the forward pass."""
        with ExitStack() as undo:
            self._install(batch, undo)
            arguments: dict[str, Any] = {"input_ids": batch.input_ids, "use_cache": False}
            if batch.position_ids is not None:
                arguments["position_ids"] = batch.position_ids
            if with_router_logits:
                arguments["output_router_logits"] = True
            yield self._model(**arguments)

    def _install(self, batch: MicroBatch, undo: ExitStack) -> None:
        model, settings = self._model, self._settings
        if settings.batching == "packed":
            self._attention.begin(
                tuple(length + settings.virtual_tokens for length in batch.lengths), batch.input_ids.device
            )
            AttentionInterface.register(_PACKED, self._attention)
        if settings.batching == "single":
            forget_longest_example(model)
        if settings.batching == "packed" or settings.attention == "eager":
            previous = swap_attention(model, _PACKED if settings.batching == "packed" else "eager")
            undo.callback(swap_attention, model, previous)
        if isinstance(settings.loss, ChunkedLoss):
            # The loss is taken inside the head's one call, where FSDP has its weight gathered.
            head = cast(nn.Linear, model.get_submodule(settings.loss.head))
            undo.callback(_set_forward, head, vars(head).get("forward"))
            _set_forward(head, partial(self._loss_in_head, head, batch, settings.loss))
            undo.enter_context(head.register_forward_hook(self._keep_loss))
        # Before FSDP's own hook, which must see the tensors that the backward pass starts from.
        undo.enter_context(model.register_forward_hook(partial(self._to_losses, batch), prepend=True))

    def _loss_in_head(
        self, head: nn.Linear, batch: MicroBatch, settings: ChunkedLoss, hidden: torch.Tensor
    ) -> torch.Tensor:
        return chunked_cross_entropy(hidden.flatten(0, -2)[batch.positions], head, batch.targets, settings)

    def _keep_loss(self, head: nn.Module, inputs: object, loss: torch.Tensor) -> torch.Tensor:
        self._head_loss = loss
        return torch.tensor([[_STAND_IN_LOGITS]], device=loss.device)

    def _to_losses(self, batch: MicroBatch, model: nn.Module, inputs: object, output: Any) -> Losses:
        router_logits = tuple(output.get("router_logits") or ())
        if not isinstance(self._settings.loss, ChunkedLoss):
            logits = output.logits.flatten(0, -2)[batch.positions].float()
            if self._settings.loss == ScoreLoss(outputs=1):
                return Losses(mse_loss(logits[:, 0], batch.targets.float(), reduction="sum"), router_logits)
            return Losses(cross_entropy(logits, batch.targets.long(), reduction="sum"), router_logits)
        if not self._is_transform_confirmed:
            expected = transform_logits(torch.tensor(_STAND_IN_LOGITS), self._settings.loss.transform)
            if not torch.allclose(output.logits.flatten().float().cpu(), expected, rtol=1e-5):
                raise plan_mismatch("it scales or caps its logits in another way")
            self._is_transform_confirmed = True
        return Losses(self._head_loss, router_logits)


def _set_forward(module: nn.Module, forward: Callable[..., torch.Tensor] | None) -> None:
    """None goes back to the class's own."""
    if forward is None:
        del module.forward
    else:
        module.forward = forward
