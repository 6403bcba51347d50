"""Cross-entropy straight from hidden states: logits exist a chunk at a time, and only at labelled positions."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Shard
from torch.nn.functional import linear

from shardplan.schemas.graph.probe import LogitTransform
from shardplan.schemas.plan.forward import ChunkedLoss


def transform_logits(logits: torch.Tensor, transform: LogitTransform) -> torch.Tensor:
    """In place."""
    if transform.scale != 1:
        logits.mul_(transform.scale)
    return logits if transform.cap is None else logits.div_(transform.cap).tanh_().mul_(transform.cap)


def _loss_and_gradient(
    logits: torch.Tensor, targets: torch.Tensor, transform: LogitTransform, group: dist.ProcessGroup | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The summed loss, and its gradient for the untransformed logits. `group` shares out the vocabulary."""
    logits = transform_logits(logits, transform)
    slope = transform.scale if transform.cap is None else (1 - (logits / transform.cap) ** 2) * transform.scale
    width = logits.shape[1]
    columns = targets[:, None] - (group.rank() * width if group else 0)
    is_here = ((columns >= 0) & (columns < width)).to(logits.dtype)
    columns = columns.clamp(0, width - 1)
    largest = logits.amax(dim=1, keepdim=True)
    if group:
        dist.all_reduce(largest, dist.ReduceOp.MAX, group)
    picked = logits.sub_(largest).gather(1, columns) * is_here
    sums = torch.stack([logits.exp_().sum(dim=1, keepdim=True), picked])
    if group:
        dist.all_reduce(sums, group=group)
    gradient = logits.div_(sums[0]).scatter_add_(1, columns, -is_here)
    return (sums[0].log() - sums[1]).sum(), gradient if transform == LogitTransform() else gradient.mul_(slope)


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Takes the gradients during the forward pass, while each chunk of logits is at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        settings: ChunkedLoss,
        group: dist.ProcessGroup | None,
    ) -> torch.Tensor:
        inputs: Iterable[tuple[Any, bool]] = zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        for_hidden, for_weight, for_bias = (torch.zeros_like(each) if needed else None for each, needed in inputs)
        total = hidden.new_zeros((), dtype=torch.float32)
        for start in range(0, len(targets), settings.chunk_tokens):
            rows = slice(start, start + settings.chunk_tokens)
            loss, gradient = _loss_and_gradient(
                linear(hidden[rows], weight, bias).float(), targets[rows], settings.transform, group
            )
            total += loss
            gradient = gradient.to(weight.dtype)
            if for_hidden is not None:
                torch.mm(gradient, weight, out=for_hidden[rows])
            if for_weight is not None:
                for_weight.addmm_(gradient.T, hidden[rows])
            if for_bias is not None:
                for_bias += gradient.sum(dim=0)
            del gradient  # before the next chunk's logits are made
        if group and for_hidden is not None:
            dist.all_reduce(for_hidden, group=group)
        ctx.gradients = (for_hidden, for_weight, for_bias)
        return total

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return (*(None if each is None else each.mul_(upstream) for each in gradients), None, None, None)


def chunked_cross_entropy(
    hidden: torch.Tensor, head: nn.Linear, targets: torch.Tensor, settings: ChunkedLoss
) -> torch.Tensor:
    """The sum over rows. Ranks of one tensor group have the same rows, so only they talk for each chunk."""
    weight: torch.Tensor = head.weight
    is_cut_by_token = isinstance(weight, DTensor) and weight.placements == (Shard(0),)
    group = weight.device_mesh.get_group() if isinstance(weight, DTensor) and is_cut_by_token else None

    def plain(tensor: torch.Tensor | None) -> torch.Tensor | None:
        if tensor is not None and not torch.is_grad_enabled():
            tensor = tensor.detach()  # or the forward pass would still take its gradient
        if not isinstance(tensor, DTensor):
            return tensor
        return tensor.to_local() if is_cut_by_token else tensor.full_tensor()

    total: torch.Tensor = _ChunkedCrossEntropy.apply(  # type: ignore[no-untyped-call]
        hidden.to(weight.dtype), plain(weight), plain(head.bias), targets, settings, group
    )
    return total
