"""Runs a language model on a micro-batch with the plan's kernels, and hands its outputs to a loss function."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, assert_never, cast

import torch
from torch import nn
from transformers import PreTrainedModel

from shardplan.runtime.adapters.ptuning import EXAMPLES_IN_ROW
from shardplan.runtime.adapters.token_rows import head_rows_of
from shardplan.runtime.compat.transformers import forget_longest_example, swap_attention
from shardplan.runtime.parallel.context import ContextGroup, HeadExchange
from shardplan.runtime.parallel.own_loops import in_built_in_step
from shardplan.schemas.plan.forward import ChunkedLoss, Forward, ModelLoss
from shardplan.training.kernels.attention import PackedAttention
from shardplan.training.kernels.cross_entropy import ChunkedHead, transform_logits
from shardplan.training.kernels.example_attention import steady_sdpa
from shardplan.training.kernels.hybrid import HybridKernels
from shardplan.training.kernels.shared_prompts import RowExchange, SharingExchange, Unsplit
from shardplan.training.micro_batch import MicroBatch
from shardplan.training.model_outputs import ChunkedOutputs, LogitOutputs, ModelOutputs
from shardplan.training.objectives.interface import Losses
from shardplan.training.transform_check import TransformCheck

LossFunction = Callable[[ModelOutputs], torch.Tensor]


class _LossFromLogits:
    """Takes the loss once the model has returned its logits."""

    def __init__(self, batch: MicroBatch, loss_of: LossFunction, virtual_tokens: int) -> None:
        self._batch, self._loss_of, self._virtual_tokens = batch, loss_of, virtual_tokens
        self._hidden: torch.Tensor | None = None

    def install(self, model: PreTrainedModel, undo: ExitStack) -> None:
        if (head := model.get_output_embeddings()) is not None:
            undo.enter_context(head.register_forward_pre_hook(self._keep_input, prepend=True))

    def _keep_input(self, head: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        self._hidden = inputs[0]

    def finish(self, logits: torch.Tensor) -> torch.Tensor:
        hidden, self._hidden = self._hidden, None
        return self._loss_of(LogitOutputs(self._batch, hidden, logits, self._virtual_tokens))


class _LossInHead:
    """Takes the loss during the call of the head, the only time at which FSDP has the head's weight gathered.

    The model itself gets only the logits of the last token, much as in generation.
    """

    def __init__(self, batch: MicroBatch, loss_of: LossFunction, settings: ChunkedLoss, check: TransformCheck) -> None:
        self._batch, self._loss_of, self._settings = batch, loss_of, settings
        self._check = check

    def install(self, model: PreTrainedModel, undo: ExitStack) -> None:
        self._model = model
        self._head = cast(nn.Linear, model.get_submodule(self._settings.head))
        undo.enter_context(_forward_replaced(self._head, self._logits_and_loss))
        undo.enter_context(self._head.register_forward_hook(self._keep_loss))

    def _logits_and_loss(self, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The loss is among the results so that FSDP gathers the weight again when the backward pass reaches it."""
        head = ChunkedHead.of(self._head, self._settings, head_rows_of(self._model))
        with torch.no_grad():
            last_logits = head.logits(hidden.flatten(0, -2)[None, -1:])
        return last_logits, self._loss_of(ChunkedOutputs(self._batch, hidden, head))

    def _keep_loss(self, head: nn.Module, inputs: object, results: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        self._last_logits, self._loss = results
        return self._last_logits.clone()  # some models change their logits in place

    def finish(self, logits: torch.Tensor) -> torch.Tensor:
        self._check.compare(logits, transform_logits(self._last_logits, self._settings.transform))
        del self._last_logits
        return self._loss


@contextmanager
def _forward_replaced(module: nn.Module, forward: Callable[..., object]) -> Iterator[None]:
    own = vars(module).get("forward")
    module.forward = forward
    try:
        yield
    finally:
        if own is None:
            del module.forward
        else:
            module.forward = own


class LanguageModelForward:
    """The model uses the plan's kernels only inside `kernels_for`. Outside, it is stock, and can generate."""

    def __init__(self, model: PreTrainedModel, settings: Forward, context: ContextGroup | None = None) -> None:
        self._model, self._settings, self._context = model, settings, context
        self.is_packed = settings.batching == "packed" or context is not None
        self.shares_prompts = settings.shares_prompts
        self._attention = PackedAttention(settings.attention)
        self._hybrid = HybridKernels(model, settings.hybrid) if settings.hybrid else None
        self._transform_check = TransformCheck()

    def _lengths_in_row(self, batch: MicroBatch) -> list[int]:
        lengths = batch.lengths if self.is_packed else (batch.input_ids.shape[1],)
        return [self._settings.virtual_tokens + each for each in lengths]

    def _set_up_attention(self, batch: MicroBatch, exchange: RowExchange | None, undo: ExitStack) -> None:
        model, settings = self._model, self._settings
        if settings.batching == "single":
            forget_longest_example(model)
        if settings.replaces_attention or exchange:
            self._attention.begin(self._lengths_in_row(batch), batch.input_ids.device, len(batch.input_ids), exchange)
            undo.enter_context(self._attention.used_by(model))
        elif settings.attention == "eager":
            undo.callback(swap_attention, model, swap_attention(model, "eager"))
        if settings.attention == "sdpa" and batch.input_ids.is_cuda:
            undo.enter_context(steady_sdpa())

    def _loss_taker(self, batch: MicroBatch, loss_of: LossFunction) -> _LossInHead | _LossFromLogits:
        kernel = self._settings.loss
        match kernel:
            case ChunkedLoss():
                return _LossInHead(batch, loss_of, kernel, self._transform_check)
            case ModelLoss() | None:
                return _LossFromLogits(batch, loss_of, self._settings.virtual_tokens)
            case _:
                assert_never(kernel)

    def _exchange(self, batch: MicroBatch) -> RowExchange | None:
        device, shared = batch.input_ids.device, batch.shared
        exchange: RowExchange = Unsplit()
        if self._context:
            exchange = HeadExchange(self._context, len(shared.kept) if shared else sum(batch.lengths), device)
        elif not self.shares_prompts:  # if it does, every micro-batch takes this way, and a block is compiled once
            return None
        return SharingExchange(exchange, shared, device) if shared else exchange

    @contextmanager
    def kernels_for(self, batch: MicroBatch) -> Iterator[None]:
        """Around the forward pass, and the backward pass too: with activation checkpointing, it repeats parts of it."""
        device, exchange = batch.input_ids.device, self._exchange(batch)
        with ExitStack() as undo:
            self._set_up_attention(batch, exchange, undo)
            if self._hybrid:
                self._hybrid.begin(self._lengths_in_row(batch), device, exchange)
                undo.enter_context(self._hybrid.in_use())
            yield

    def losses(self, batch: MicroBatch, loss_of: LossFunction, with_router_logits: bool) -> Losses:
        """The forward pass."""
        arguments: dict[str, Any] = {"input_ids": batch.input_ids, "use_cache": False}
        if batch.position_ids is not None:
            arguments["position_ids"] = batch.position_ids
        if self._settings.virtual_tokens:
            arguments[EXAMPLES_IN_ROW] = len(self._lengths_in_row(batch))
        if with_router_logits:
            arguments["output_router_logits"] = True
        self._transform_check.raise_if_failed()
        taker = self._loss_taker(batch, loss_of)

        def to_losses(model: nn.Module, inputs: object, output: Any) -> Losses:
            return Losses(taker.finish(output.logits), tuple(output.get("router_logits") or ()))

        with in_built_in_step(self._model), ExitStack() as undo:
            taker.install(self._model, undo)
            # Before FSDP's own hook, which must see the tensors that the backward pass starts from.
            undo.enter_context(self._model.register_forward_hook(to_losses, prepend=True))
            losses: Losses = self._model(**arguments)
        return losses
