"""Initial values that follow from a matrix with a row for each token: its new rows, and copies of chosen rows."""

from collections.abc import Callable, Iterator, Sequence

import torch

from shardplan.runtime.tensors import slices
from shardplan.schemas.plan.layout import Box

ReadPart = Callable[[Box], torch.Tensor]

# The mean of a large matrix is taken over this many evenly spaced blocks, so that no rank reads all of it.
_SAMPLED_BLOCKS, _BLOCK_ROWS = 64, 64


def _sampled_rows(shape: tuple[int, ...]) -> list[range]:
    rows = shape[0]
    if len(shape) == 1 or rows <= _SAMPLED_BLOCKS * _BLOCK_ROWS:
        return [range(rows)]
    starts = (rows * block // _SAMPLED_BLOCKS for block in range(_SAMPLED_BLOCKS))
    return [range(start, start + _BLOCK_ROWS) for start in starts]


def _mean_row(read: ReadPart, shape: tuple[int, ...]) -> torch.Tensor:
    """Always of whole rows, so that every layout adds the same numbers in the same order."""
    blocks = _sampled_rows(shape)
    sums = [read((block, *map(range, shape[1:]))).sum(dim=0, dtype=torch.float64) for block in blocks]
    return (torch.stack(sums).sum(dim=0) / sum(map(len, blocks))).float()


def extended_part(read_stored: ReadPart, stored_shape: tuple[int, ...], box: Box) -> torch.Tensor:
    """The part `box` of a stored weight that goes on with copies of its mean row."""
    rows, *inner = box
    stored_rows = range(rows.start, min(rows.stop, stored_shape[0]))
    if len(stored_rows) == len(rows):
        return read_stored(box)
    part = torch.empty(tuple(map(len, box)))
    if stored_rows:
        part[: len(stored_rows)] = read_stored((stored_rows, *inner))
    part[len(stored_rows) :] = _mean_row(read_stored, stored_shape)[slices(tuple(inner))]
    return part


def _runs(ids: Sequence[int]) -> Iterator[range]:
    """Splits the ids into ranges of consecutive ones."""
    start = 0
    for end in range(1, len(ids) + 1):
        if end == len(ids) or ids[end] != ids[end - 1] + 1:
            yield range(ids[start], ids[end - 1] + 1)
            start = end


def chosen_rows(read_matrix: ReadPart, ids: Sequence[int], box: Box) -> torch.Tensor:
    """The part `box` of the table that the matrix's rows `ids` make."""
    places, columns = box
    if not all(box):
        return torch.empty(len(places), len(columns))
    return torch.cat([read_matrix((run, columns)).float() for run in _runs(ids[places.start : places.stop])])
