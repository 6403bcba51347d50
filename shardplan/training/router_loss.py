"""A mixture of experts' load-balancing loss, over examples that are spread across ranks."""

from collections.abc import Callable, Sequence

import torch


def balancing_loss(
    router_logits: Sequence[torch.Tensor],
    real: torch.Tensor,
    top_k: int,
    sum_over_ranks: Callable[[torch.Tensor], None],
) -> torch.Tensor:
    """This rank's term of: experts x the sum over experts of (share of tokens) x (mean probability).

    The shares have no gradient, so with them summed over ranks, the ranks' terms add up to one process's loss.
    """
    probabilities = torch.stack([logits.flatten(0, -2).float().softmax(dim=-1) for logits in router_logits])
    layers, _, experts = probabilities.shape
    weights = real.to(probabilities.dtype)[None, :, None]
    chosen = probabilities.topk(top_k, dim=-1).indices
    # Each expert's token count and then the total, in one tensor so that one all-reduce sums both.
    tally = probabilities.new_zeros(experts + 1)
    tally.scatter_add_(0, chosen.flatten(), weights.expand_as(chosen).flatten())
    tally[-1] = layers * weights.sum()
    sum_over_ranks(tally)
    return experts * (tally[:-1] * (probabilities * weights).sum(dim=(0, 1))).sum() / tally[-1] ** 2
