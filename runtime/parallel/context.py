"""Context parallelism, as in DeepSpeed-Ulysses. A rank has a share of a packed row's tokens, with all their heads.

For attention, an all-to-all gives it all the tokens of a share of the heads. So every kernel runs as it does unsplit,
and the ranks have the same work whatever the examples' lengths.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from shardplan.runtime.grouped_experts import moved
from shardplan.runtime.parallel.ranks import Ranks
from shardplan.runtime.tensors import uploaded
from shardplan.schemas.mesh import Axis
from shardplan.schemas.plan.context import TokenSplit
from shardplan.schemas.plan.forward import Forward


class ContextGroup:
    """The ranks that share a row. Their places for tokens are numbered through, from the first rank's."""

    def __init__(self, ranks: int, rank: int, group: dist.ProcessGroup | None, least_padding: int = 0) -> None:
        self.ranks, self.rank = ranks, rank
        self._group, self._least_padding = group, least_padding

    def width(self, tokens: int) -> int:
        """How many places each rank has."""
        return TokenSplit(tokens, self.ranks, self._least_padding).width

    def places(self, tokens: int) -> torch.Tensor:
        """The place of each of the row's tokens."""
        split = TokenSplit(tokens, self.ranks, self._least_padding)
        return torch.cat([rank * split.width + torch.arange(len(split.tokens_of(rank))) for rank in range(self.ranks)])

    def total(self, own: torch.Tensor) -> torch.Tensor:
        """The sum over the ranks, which passes no gradient back."""
        summed = own.detach().clone()
        dist.all_reduce(summed, group=self._group)
        return summed

    def all_to_all(self, parts: torch.Tensor) -> torch.Tensor:
        """Dim 0 has a part for each rank."""
        arrived = torch.empty_like(parts, memory_format=torch.contiguous_format)
        dist.all_to_all_single(arrived, parts.contiguous(), group=self._group)
        return arrived


def context_group(ranks: Ranks, forward: Forward) -> ContextGroup | None:
    if ranks.mesh.context == 1:
        return None
    # A model that rescales positions by the longest must see the last one on every rank, and padding has it.
    least_padding = 1 if forward.batching == "single" else 0
    group = ranks.submesh(Axis.CONTEXT).get_group()
    return ContextGroup(ranks.mesh.context, ranks.coordinates[Axis.CONTEXT], group, least_padding)


class HeadExchange:
    """For one row. Tensors are (tokens, heads, ...). An `order` lists the heads of each rank in turn."""

    def __init__(self, group: ContextGroup, tokens: int, device: torch.device) -> None:
        self._group, self._device = group, device
        self.ranks, self._width = group.ranks, group.width(tokens)
        self._places = uploaded(group.places(tokens), device)

    def _exchanged(self, parts: torch.Tensor) -> torch.Tensor:
        return moved(parts, self._group.all_to_all, self._group.all_to_all)

    def _without_padding(self, padded: torch.Tensor) -> torch.Tensor:
        return padded.index_select(0, self._places)

    def _with_padding(self, whole: torch.Tensor) -> torch.Tensor:
        return whole.new_zeros(self.ranks * self._width, *whole.shape[1:]).index_copy_(0, self._places, whole)

    def _in_order(self, values: torch.Tensor, dim: int, order: Sequence[int]) -> torch.Tensor:
        if list(order) == list(range(values.shape[dim])):
            return values
        return values.index_select(dim, uploaded(torch.tensor(order), self._device))

    def own_heads(self, per_head: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
        """This rank's part of a weight that starts with the heads."""
        return self._in_order(per_head, 0, order).chunk(self.ranks)[self._group.rank]

    def to_heads(self, share: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
        """From this rank's places to its heads of all the tokens, without padding."""
        by_rank = torch.unflatten(self._in_order(share, 1, order), 1, (self.ranks, -1)).transpose(0, 1)
        return moved(self._exchanged(by_rank).flatten(0, 1), self._without_padding, self._with_padding)

    def to_tokens(self, whole: torch.Tensor, heads: int) -> torch.Tensor:
        """The way back, for the first `heads` of all the ranks' heads. Padding gets zeros."""
        padded = moved(whole, self._with_padding, self._without_padding)
        arrived = self._exchanged(torch.unflatten(padded, 0, (self.ranks, -1)))
        return arrived.transpose(0, 1).flatten(1, 2)[:, :heads].contiguous()
