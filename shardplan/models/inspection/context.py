"""Finds out whether a model can work on a share of a row's tokens, by running a miniature on shuffled ones."""

from collections.abc import Callable

import torch

from shardplan.runtime.parallel.context import ContextGroup
from shardplan.schemas.graph.probe import Batching, ContextProbe

_PADDING = 3


class _Reversed(ContextGroup):
    """One rank, whose share is some padding and then all the tokens, in reverse order."""

    def __init__(self) -> None:
        super().__init__(ranks=1, rank=0, group=None, least_padding=_PADDING)

    def places(self, tokens: int) -> torch.Tensor:
        return self.width(tokens) - 1 - torch.arange(tokens)

    def all_to_all(self, parts: torch.Tensor) -> torch.Tensor:
        return parts.clone()


def probe_context(batching: Batching, has_own_formula: bool, is_exact: Callable[[ContextGroup], bool]) -> ContextProbe:
    """`is_exact` says whether packed examples get their own gradients, when the row is shared out so."""
    if batching != "packed":
        return ContextProbe(obstacle="its examples cannot be packed into one row")
    if has_own_formula:
        return ContextProbe(obstacle="its attention has terms that only its own code computes, on all heads at once")
    if not is_exact(_Reversed()):
        return ContextProbe(obstacle="it counts positions itself, or mixes them outside attention and the known scans")
    return ContextProbe()
