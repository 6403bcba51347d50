"""Which training examples `data.eval` holds out. Jobs with other seeds get the same split."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardplan.data.examples import Boundary
from shardplan.data.rows import nothing_to_hold_out
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.spec.data import Evaluation


def _units(boundaries: NDArray[Any], fraction: float | None) -> NDArray[np.int64]:
    """Numbers the examples that stay together: a row's. Documents are divided only if too few for the fraction."""
    is_last = boundaries == Boundary.ROW
    if fraction and (is_last.sum() < 2 or is_last.sum() * fraction < 0.5):
        is_last = np.isin(boundaries, [each for each in Boundary if each.may_part])
    units: NDArray[np.int64] = is_last.cumsum() - is_last
    return units


def _too_many_rows(rows: int, sizes: Sequence[int], most: int) -> ShardplanError:
    where = "" if len(sizes) == 1 else " in some source"
    message = f"holding out {rows:,} of the {sum(sizes):,} usable rows would leave none to train on{where}"
    hint = f"use at most {most:,}" if most else "use fraction, which can divide a long document, or remove data.eval"
    return ShardplanError(codes.BAD_DATA.at("data.eval.rows", message, hint))


def _counts(evaluation: Evaluation, sizes: Sequence[int]) -> list[int]:
    """How many units each source gives. It keeps at least one."""
    spare = [max(size - 1, 0) for size in sizes]
    total = sum(spare)
    if rows := evaluation.rows:
        if rows > total:
            raise _too_many_rows(rows, sizes, total)
        # Rounding the running sum makes the shares add up exactly.
        ends = [(rows * each + total // 2) // total for each in itertools.accumulate(spare, initial=0)]
        return [end - start for start, end in itertools.pairwise(ends)]
    assert evaluation.fraction is not None
    if not total:
        raise nothing_to_hold_out()
    return [min(max(round(size * evaluation.fraction), 1), most) for size, most in zip(sizes, spare, strict=True)]


def held_out_masks(evaluation: Evaluation, boundaries: Sequence[NDArray[Any]]) -> list[NDArray[np.bool_]]:
    """For each source, from what ends with each of its examples, whether that example is held out."""
    units = [_units(each, evaluation.fraction) for each in boundaries]
    sizes = [int(each.max(initial=-1)) + 1 for each in units]
    masks = []
    for own, size, count in zip(units, sizes, _counts(evaluation, sizes), strict=True):
        is_chosen = np.zeros(size, bool)
        is_chosen[np.random.RandomState(0).permutation(size)[:count]] = True
        masks.append(is_chosen[own])
    return masks
