"""A mixture of experts' load-balancing loss, over examples that are spread across ranks."""

from collections.abc import Callable, Sequence

import torch


def routing_totals(router_logits: Sequence[torch.Tensor], real: torch.Tensor, top_k: int) -> torch.Tensor:
    """Two rows: how often each expert is chosen, and its summed probability times the number of experts.

    The totals of different layers add up, so a pipeline's stages pass them on.
    """
    probabilities = torch.stack([logits.flatten(0, -2).float().softmax(dim=-1) for logits in router_logits])
    experts = probabilities.shape[-1]
    weights = real.to(probabilities.dtype)[None, :, None]
    chosen = probabilities.topk(top_k, dim=-1).indices
    choices = probabilities.new_zeros(experts).scatter_add_(0, chosen.flatten(), weights.expand_as(chosen).flatten())
    return torch.stack([choices, experts * (probabilities * weights).sum(dim=(0, 1))])


def balancing_loss(totals: torch.Tensor, top_k: int, sum_over_ranks: Callable[[torch.Tensor], None]) -> torch.Tensor:
    """This rank's term of: experts x the sum over experts of (share of tokens) x (mean probability).

    The shares have no gradient, so with them summed over ranks, the ranks' terms add up to one process's loss.
    """
    choices = totals[0].detach().clone()
    sum_over_ranks(choices)
    return (choices * totals[1]).sum() / (choices.sum() / top_k) ** 2
