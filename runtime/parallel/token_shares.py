"""Moves hidden states between their whole form and the share of the tokens that one rank of a tensor group has."""

import torch
from torch.nn.functional import pad

from shardplan.runtime.compat.collectives import all_gather, reduce_scatter
from shardplan.runtime.compat.torch import reshape_without_view
from shardplan.runtime.grouped_experts import Move, moved
from shardplan.schemas.arithmetic import ceil_div

# A single token would be compiled apart.
_FEWEST_TOKENS = 2


class TokenShares:
    """Whole states are (rows, length, width). Their tokens, padded with zeros, make equal shares of (1, tokens, width).

    The gradient of whole states is either the same on every rank, or `partial`: the ranks' gradients add up to it.
    """

    def __init__(self, ranks: int, rank: int, group: str) -> None:
        self.ranks, self.rank, self._group = ranks, rank, group
        self.sizes = torch.empty(0, 0, 0, 0, device="cpu")
        """Its shape is (rows, length, tokens of a share, 0). Compiled code would take plain numbers for constants."""

    def begin(self, whole: torch.Tensor) -> None:
        rows, length, _ = whole.shape
        tokens = max(ceil_div(rows * length, self.ranks), _FEWEST_TOKENS)
        if (rows, length) == (1, tokens):  # its shape must tell a share from the whole
            tokens += 1
        self.sizes = torch.empty(rows, length, tokens, 0, device="cpu")

    def is_share(self, value: object) -> bool:
        return isinstance(value, torch.Tensor) and value.shape[:-1] == (1, self.sizes.shape[2])

    def all_gather(self, share: torch.Tensor) -> torch.Tensor:
        return all_gather(share, self.ranks, self._group)

    def reduce_scatter(self, tokens: torch.Tensor) -> torch.Tensor:
        return reduce_scatter(tokens, self.ranks, self._group)

    def own_part(self, tokens: torch.Tensor) -> torch.Tensor:
        """A copy, since a view would keep all the tokens alive."""
        return tokens.reshape(self.ranks, -1, tokens.shape[-1])[self.rank].clone()

    def _to_share(self, whole: torch.Tensor, there: Move) -> torch.Tensor:
        tokens = whole.flatten(0, -2)
        padding = self.ranks * self.sizes.shape[2] - tokens.shape[0]
        if torch.compiler.is_compiling() or padding:
            tokens = pad(tokens, (0, 0, 0, padding))
        share = moved(tokens, there, self.all_gather)
        # Changing a true view in place, as some models do, would drop FSDP's hook.
        return reshape_without_view(share, (1, *share.shape))

    def split(self, whole: torch.Tensor) -> torch.Tensor:
        """This rank's share of states that every rank has."""
        return self._to_share(whole, self.own_part)

    def sum_and_split(self, partial: torch.Tensor) -> torch.Tensor:
        """This rank's share of the sum of the ranks' states."""
        return self._to_share(partial, self.reduce_scatter)

    def gather(self, share: torch.Tensor, partial: bool = False) -> torch.Tensor:
        rows, length = self.sizes.shape[:2]
        tokens = moved(share.flatten(0, 1), self.all_gather, self.reduce_scatter if partial else self.own_part)
        if torch.compiler.is_compiling() or len(tokens) > rows * length:
            tokens = tokens.narrow(0, 0, rows * length)
        return reshape_without_view(tokens, (rows, length, share.shape[-1]))
