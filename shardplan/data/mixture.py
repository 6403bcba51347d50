"""Interleaves weighted sources, so that every stretch of a run has nearly their exact shares."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

# Keeps the product of two whole weights within 64 bits.
_LARGEST_TOTAL = 2**30


def whole_weights(weights: Sequence[float]) -> list[int]:
    """Whole numbers in the same proportions: exactly for weights such as 0.7, and else to nine digits."""
    exact = [Fraction(str(weight)) for weight in weights]
    shares = [weight / sum(exact) for weight in exact]
    total = min(math.lcm(*(share.denominator for share in shares)), _LARGEST_TOTAL)
    return [max(round(share * total), 1) for share in shares]


def _taken_before(positions: NDArray[np.int64], weight: int, total: int) -> NDArray[np.int64]:
    """`position * weight / total`, rounded."""
    periods, rest = np.divmod(positions, total)
    taken: NDArray[np.int64] = periods * weight + (rest * weight + total // 2) // total
    return taken


def interleave(positions: range, weights: Sequence[int]) -> list[tuple[NDArray[np.int64], range]]:
    """For each source, which of the positions it fills, by index, and which turns of its own those are.

    Two halves of the sources alternate as in Bresenham's line algorithm, and so do the halves of each. So before any
    position, a source's count differs from its share by at most a half for each level of halving.
    """
    if len(weights) == 1:
        return [(np.arange(len(positions)), positions)]
    middle = len(weights) // 2
    taken = _taken_before(np.arange(positions.start, positions.stop + 1), sum(weights[:middle]), sum(weights))
    goes_to_first = np.diff(taken) > 0
    first = range(int(taken[0]), int(taken[-1]))
    second = range(positions.start - first.start, positions.stop - first.stop)
    halves = (
        (np.flatnonzero(goes_to_first), first, weights[:middle]),
        (np.flatnonzero(~goes_to_first), second, weights[middle:]),
    )
    return [(indices[inner], own) for indices, turns, half in halves for inner, own in interleave(turns, half)]
