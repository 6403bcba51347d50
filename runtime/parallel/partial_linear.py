"""A tensor-parallel linear layer in a sublayer that ends with a reduce-scatter.

There, every replicated tensor has a partial gradient. One reduce-scatter sums that of the sublayer's input, and the
step sums those of the weights. So no layer needs an all-reduce, whichever adapter surrounds it.
"""

from dataclasses import dataclass

import torch

from shardplan.runtime.grouped_experts import moved
from shardplan.runtime.parallel.local_linear import LocalLinear
from shardplan.runtime.parallel.token_shares import TokenShares
from shardplan.runtime.tensors import local_shard


@dataclass(frozen=True)
class PartialLinear(LocalLinear):
    shares: TokenShares

    def _colwise(self, input: torch.Tensor) -> torch.Tensor:
        output = self._on_own_shard(input, with_bias=True)
        if self.style == "colwise":
            return output
        by_rank = moved(output[None], self.shares.all_gather, self.shares.reduce_scatter)
        return torch.cat(by_rank.unbind(), dim=-1)

    def _rowwise(self, input: torch.Tensor) -> torch.Tensor:
        if self.style == "rowwise_split_input":
            input = input.chunk(self.shares.ranks, dim=-1)[self.rank]
        share = self.shares.sum_and_split(self._on_own_shard(input, with_bias=False))
        bias = getattr(self.layer, "bias", None)
        return share if bias is None else share + local_shard(bias)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self._colwise(input) if self.style.startswith("colwise") else self._rowwise(input)
