"""The tensors that a micro-batch of tokenised examples becomes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from shardplan.data.examples import IGNORED, Example
from shardplan.runtime.tensors import uploaded

# Run by a rank that has no examples, so that it still joins every collective.
_FILLER = Example(input_ids=(0, 0), labels=(IGNORED, IGNORED))


class ExampleTargets(NamedTuple):
    """What the model should predict for one example."""

    positions: torch.Tensor
    """The tokens at which it predicts, counted from the example's start."""
    values: torch.Tensor


@dataclass(frozen=True)
class MicroBatch:
    input_ids: torch.Tensor
    position_ids: torch.Tensor | None
    lengths: tuple[int, ...]
    positions: torch.Tensor
    """For each target, the index of the token that predicts it, in the flattened `input_ids`."""
    targets: torch.Tensor
    target_counts: tuple[int, ...]
    """How many of the targets each example has."""
    real: torch.Tensor
    """For each token of the flattened `input_ids`, whether it is neither padding nor filler."""


def collate(
    examples: Sequence[Example], targets_of: Callable[[Example], ExampleTargets], packed: bool, device: torch.device
) -> MicroBatch:
    """One row of examples end to end, or a row for each. A causal model needs no mask for padding on the right."""

    def joined(rows: Sequence[Sequence[int]]) -> torch.Tensor:
        tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
        return uploaded(torch.cat(tensors)[None] if packed else pad_sequence(tensors, batch_first=True), device)

    present = examples or [_FILLER]
    lengths = tuple(len(example.input_ids) for example in present)
    widths = lengths if packed else [max(lengths)] * len(lengths)
    starts = accumulate(widths[:-1], initial=0)
    targets = [targets_of(example) for example in present]
    positions = [start + each.positions for start, each in zip(starts, targets, strict=True)]
    return MicroBatch(
        input_ids=joined([example.input_ids for example in present]),
        position_ids=joined([range(length) for length in lengths]) if packed else None,
        lengths=lengths,
        positions=uploaded(torch.cat(positions), device),
        targets=uploaded(torch.cat([each.values for each in targets]), device),
        target_counts=tuple(len(each.values) for each in targets),
        real=joined([[bool(examples)] * length for length in lengths]).flatten(),
    )
