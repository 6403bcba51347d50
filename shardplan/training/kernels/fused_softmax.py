"""A chunk's loss in one compiled pass over its logits, and its gradient in another. Neither makes an fp32 copy."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from shardplan.runtime.compat.torch import compile_whole, mark_static
from shardplan.schemas.graph.probe import LogitTransform


def _transformed(logits: torch.Tensor, scale: float, cap: float | None) -> torch.Tensor:
    scaled = logits.float() * scale
    return scaled if cap is None else cap * torch.tanh(scaled / cap)


def _statistics(logits: torch.Tensor, columns: torch.Tensor, scale: float, cap: float | None) -> torch.Tensor:
    """(2, rows): the logarithm of the softmax's denominator, and the target's logit, or 0 if it is not among these."""
    values = _transformed(logits, scale, cap)
    # Inductor turns exactly this form into an online softmax, which reads the logits once.
    largest = values.amax(dim=1, keepdim=True)
    total = (values - largest).exp().sum(dim=1, keepdim=True)
    nearest = columns.clamp(0, logits.shape[1] - 1)
    picked = _transformed(logits.gather(1, nearest[:, None]), scale, cap).squeeze(1)
    return torch.stack([(largest + total.log()).squeeze(1), picked.where(nearest == columns, 0)])


def _write_gradient(
    logits: torch.Tensor,
    columns: torch.Tensor,
    log_denominator: torch.Tensor,
    weights: torch.Tensor,
    scale: float,
    cap: float | None,
) -> None:
    values = _transformed(logits, scale, cap)
    is_target = torch.arange(logits.shape[1], device=logits.device) == columns[:, None]
    gradient = (values - log_denominator[:, None]).exp() - is_target.float()
    slope = scale if cap is None else scale * (1 - (values / cap) ** 2)
    logits.copy_(gradient * slope * weights[:, None])


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    # A first chunk of few rows would have each row split, which costs all later chunks a second read.
    return compile_whole(function, split_reductions=False)


def _at_least_two_rows(tensor: torch.Tensor) -> torch.Tensor:
    """A single row would be compiled apart."""
    return tensor if len(tensor) > 1 else torch.cat([tensor, tensor])


class FusedSoftmax:
    """The softmax of one chunk's logits. The vocabulary is sharded over `group`, which makes this a collective."""

    def __init__(
        self, logits: torch.Tensor, targets: torch.Tensor, transform: LogitTransform, group: dist.ProcessGroup | None
    ) -> None:
        self._rows, width = logits.shape
        self._logits = _at_least_two_rows(logits)
        mark_static(self._logits, 1)
        self._columns = _at_least_two_rows(targets) - (group.rank() * width if group else 0)
        self._transform = transform.scale, transform.cap
        statistics = _compiled(_statistics)(self._logits, self._columns, *self._transform)
        by_rank = statistics[None]
        if group:
            by_rank = statistics.new_zeros(group.size(), *statistics.shape)
            by_rank[group.rank()] = statistics
            dist.all_reduce(by_rank, group=group)
        self._log_denominator = by_rank[:, 0].logsumexp(dim=0)
        self.losses = (self._log_denominator - by_rank[:, 1].sum(dim=0))[: self._rows]

    def gradient(self, weights: torch.Tensor | None) -> torch.Tensor:
        """Of the losses' weighted sum, for the untransformed logits. It overwrites them."""
        weights = torch.ones_like(self._log_denominator) if weights is None else _at_least_two_rows(weights)
        _compiled(_write_gradient)(self._logits, self._columns, self._log_denominator, weights, *self._transform)
        return self._logits[: self._rows]
