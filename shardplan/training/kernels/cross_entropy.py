"""Cross-entropy and log-probabilities straight from hidden states. Logits exist only a chunk at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Shard
from torch.nn.functional import linear

from shardplan.runtime.adapters.token_rows import HeadRows
from shardplan.schemas.graph.probe import LogitTransform
from shardplan.schemas.plan.forward import ChunkedLoss
from shardplan.training.kernels.fused_softmax import FusedSoftmax


def transform_logits(logits: torch.Tensor, transform: LogitTransform) -> torch.Tensor:
    """Applies the model's logit scale and soft cap, in place."""
    if transform.scale != 1:
        logits.mul_(transform.scale)
    return logits if transform.cap is None else logits.div_(transform.cap).tanh_().mul_(transform.cap)


def _loss_and_gradient(
    logits: torch.Tensor, targets: torch.Tensor, transform: LogitTransform, group: dist.ProcessGroup | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's loss, and its gradient for the untransformed logits. The vocabulary is sharded over `group`."""
    logits = transform_logits(logits, transform)
    slope = transform.scale if transform.cap is None else (1 - (logits / transform.cap) ** 2) * transform.scale
    width = logits.shape[1]
    columns = targets[:, None] - (group.rank() * width if group else 0)
    is_local = ((columns >= 0) & (columns < width)).to(logits.dtype)
    columns = columns.clamp(0, width - 1)
    largest = logits.amax(dim=1, keepdim=True)
    if group:
        dist.all_reduce(largest, dist.ReduceOp.MAX, group)
    picked = logits.sub_(largest).gather(1, columns) * is_local
    # The softmax's denominator and the target's logit, stacked so that one all-reduce sums both.
    sums = torch.stack([logits.exp_().sum(dim=1, keepdim=True), picked])
    if group:
        dist.all_reduce(sums, group=group)
    gradient = logits.div_(sums[0]).scatter_add_(1, columns, -is_local)
    if transform != LogitTransform():
        gradient.mul_(slope)
    return (sums[0].log() - sums[1]).squeeze(1), gradient


class _PlainSoftmax:
    """As `FusedSoftmax`, with torch's own operators on an fp32 copy of the logits."""

    def __init__(
        self, logits: torch.Tensor, targets: torch.Tensor, transform: LogitTransform, group: dist.ProcessGroup | None
    ) -> None:
        self.losses, self._gradient = _loss_and_gradient(logits, targets, transform, group)

    def gradient(self, weights: torch.Tensor | None) -> torch.Tensor:
        return self._gradient if weights is None else self._gradient.mul_(weights[:, None])


@dataclass(frozen=True)
class _TrainedRows:
    """Token rows that stand in for some of the head's. Every rank has all of them, and uses those of its shard."""

    weight: torch.Tensor
    own: slice
    columns: torch.Tensor
    """The places of the own rows in this rank's logits."""


@dataclass(frozen=True)
class ChunkedHead:
    """A linear head, as plain tensors. Under tensor parallelism they are this rank's shard of the vocabulary."""

    weight: torch.Tensor
    bias: torch.Tensor | None
    settings: ChunkedLoss
    group: dist.ProcessGroup | None
    """The ranks that the vocabulary is sharded over. They have the same rows, so they see the same chunks."""
    trained: _TrainedRows | None = None

    @classmethod
    def of(cls, head: nn.Linear, settings: ChunkedLoss, token_rows: HeadRows | None = None) -> "ChunkedHead":
        weight: torch.Tensor = head.weight
        group = None
        if isinstance(weight, DTensor) and weight.placements == (Shard(0),):
            group = weight.device_mesh.get_group()

        def plain(tensor: torch.Tensor) -> torch.Tensor:
            if not torch.is_grad_enabled():
                tensor = tensor.detach()  # or the forward pass would still take its gradient
            if not isinstance(tensor, DTensor):
                return tensor
            return tensor.to_local() if group else tensor.full_tensor()

        weight = plain(weight)
        trained = None
        if token_rows is not None:
            first = group.rank() * len(weight) if group else 0
            own, columns = token_rows.within(range(first, first + len(weight)))
            trained = _TrainedRows(plain(token_rows.weight).to(weight.dtype), own, columns)
        bias: torch.Tensor | None = head.bias
        return cls(weight, None if bias is None else plain(bias), settings, group, trained)

    def _linear(self, hidden: torch.Tensor) -> torch.Tensor:
        hidden = hidden.to(self.weight.dtype)
        logits = linear(hidden, self.weight, self.bias)
        if trained := self.trained:
            bias = None if self.bias is None else self.bias[trained.columns]
            logits.index_copy_(-1, trained.columns, linear(hidden, trained.weight[trained.own], bias))
        return logits

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """In fp32, before the model's scale and cap."""
        return self._linear(hidden).float()

    def chunks(self, rows: int) -> list[slice]:
        size = self.settings.chunk_tokens
        return [slice(start, start + size) for start in range(0, rows, size)]

    def softmax(self, hidden: torch.Tensor, targets: torch.Tensor) -> FusedSoftmax | _PlainSoftmax:
        if self.settings.fused:
            return FusedSoftmax(self._linear(hidden), targets, self.settings.transform, self.group)
        return _PlainSoftmax(self.logits(hidden), targets, self.settings.transform, self.group)

    def _apply(self, function: Any, hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        # The weights are arguments of their own, so that autograd sees them.
        weights = (self.weight, self.bias, self.trained.weight if self.trained else None)
        result: torch.Tensor = function.apply(hidden.to(self.weight.dtype), *weights, targets, self)
        return result

    def cross_entropy(self, hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """The summed loss of the rows."""
        return self._apply(_CrossEntropy, hidden, targets)

    def log_probs(self, hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """The log-probability of each row's target."""
        return self._apply(_LogProbs, hidden, targets)


class _Gradients:
    """The gradients of the hidden states, the weight, the bias and the token rows, accumulated over the chunks."""

    def __init__(self, hidden: torch.Tensor, head: ChunkedHead, needed: Sequence[bool]) -> None:
        self._hidden, self._head = hidden, head
        needs_hidden, needs_weight, needs_bias, needs_token_rows = needed[:4]
        self._grad_hidden = torch.zeros_like(hidden) if needs_hidden else None
        # The first chunk overwrites the weight's gradient, which saves a pass that fills it with zeros.
        self._overwrites = head.settings.fused and len(hidden) > 0
        allocate = torch.empty_like if self._overwrites else torch.zeros_like
        self._grad_weight = allocate(head.weight) if needs_weight else None
        self._grad_bias = torch.zeros_like(head.bias) if head.bias is not None and needs_bias else None
        self._grad_token_rows = torch.zeros_like(head.trained.weight) if head.trained and needs_token_rows else None

    def add(self, rows: slice, grad_logits: torch.Tensor) -> None:
        """Changes `grad_logits`."""
        if self._grad_bias is not None:
            self._grad_bias += grad_logits.sum(dim=0)
        if trained := self._head.trained:
            grad_columns = grad_logits[:, trained.columns]
            grad_logits.index_fill_(1, trained.columns, 0)  # the head's own rows had no part in these logits
        if self._grad_hidden is not None:
            torch.mm(grad_logits, self._head.weight, out=self._grad_hidden[rows])
            if trained:
                self._grad_hidden[rows].addmm_(grad_columns, trained.weight[trained.own])
        if self._grad_weight is not None:
            self._grad_weight.addmm_(grad_logits.T, self._hidden[rows], beta=0 if self._overwrites else 1)
            self._overwrites = False
        if trained and self._grad_token_rows is not None:
            self._grad_token_rows[trained.own].addmm_(grad_columns.T, self._hidden[rows])

    def totals(self) -> tuple[torch.Tensor | None, ...]:
        for partial_sum in (self._grad_hidden, self._grad_token_rows):
            if self._head.group and partial_sum is not None:
                dist.all_reduce(partial_sum, group=self._head.group)
        return self._grad_hidden, self._grad_weight, self._grad_bias, self._grad_token_rows


class _CrossEntropy(torch.autograd.Function):
    """All rows have the same weight, so the gradients are computed in the forward pass, from each chunk's logits."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: object,
        bias: object,
        token_rows: object,
        targets: torch.Tensor,
        head: ChunkedHead,
    ) -> torch.Tensor:
        gradients = _Gradients(hidden, head, ctx.needs_input_grad)
        total = hidden.new_zeros((), dtype=torch.float32)
        for rows in head.chunks(len(targets)):
            softmax = head.softmax(hidden[rows], targets[rows])
            total += softmax.losses.sum()
            grad_logits = softmax.gradient(None).to(hidden.dtype)
            del softmax
            gradients.add(rows, grad_logits)
            del grad_logits  # before the next chunk's logits are made
        ctx.gradients = gradients.totals()
        return total

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return (*(None if each is None else each.mul_(upstream) for each in gradients), None, None)


class _LogProbs(torch.autograd.Function):
    """A row's weight in the loss is known only in the backward pass, so that pass computes the logits again.

    A frozen head needs no second pass: each row's gradient is taken at once, and only scaled later.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: object,
        bias: object,
        token_rows: object,
        targets: torch.Tensor,
        head: ChunkedHead,
    ) -> torch.Tensor:
        is_frozen = ctx.needs_input_grad[0] and not any(ctx.needs_input_grad[1:])
        gradients = _Gradients(hidden, head, ctx.needs_input_grad) if is_frozen else None
        log_probs = hidden.new_empty(len(targets), dtype=torch.float32)
        for rows in head.chunks(len(targets)):
            softmax = head.softmax(hidden[rows], targets[rows])
            log_probs[rows] = -softmax.losses
            grad_logits = softmax.gradient(None).to(hidden.dtype) if gradients else None
            del softmax
            if gradients and grad_logits is not None:
                gradients.add(rows, grad_logits)
            del grad_logits
        ctx.head = None if gradients else head
        ctx.save_for_backward(gradients.totals()[0] if gradients else hidden, targets)
        return log_probs

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if ctx.head is None:
            by_row, _ = ctx.saved_tensors
            return ((by_row * -upstream[:, None]).to(by_row.dtype), *[None] * 5)
        hidden, targets = ctx.saved_tensors
        gradients = _Gradients(hidden, ctx.head, ctx.needs_input_grad)
        for rows in ctx.head.chunks(len(targets)):
            grad_logits = ctx.head.softmax(hidden[rows], targets[rows]).gradient(-upstream[rows])
            gradients.add(rows, grad_logits.to(hidden.dtype))
            del grad_logits
        return (*gradients.totals(), None, None)
