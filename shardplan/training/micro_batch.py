"""The tensors that a micro-batch of tokenised examples becomes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.nn.utils.rnn import pad_sequence

from shardplan.data.examples import IGNORED, Example

# Run by a rank that has nothing to do, so that it still joins every collective.
FILLER = Example(input_ids=(0, 0), labels=(IGNORED, IGNORED))


@dataclass(frozen=True)
class MicroBatch:
    input_ids: torch.Tensor
    position_ids: torch.Tensor | None
    lengths: tuple[int, ...]
    positions: torch.Tensor
    """Indices, among all tokens in row order, of those whose next token is labelled, or that end a scored example."""
    targets: torch.Tensor
    real: torch.Tensor
    """For each token in row order, whether it is neither padding nor filler."""


def collate(examples: Sequence[Example], packed: bool, device: torch.device) -> MicroBatch:
    """One row of examples end to end, or a row for each. A causal model needs no mask for padding on the right."""

    def joined(rows: Sequence[Sequence[int]], padding: int) -> torch.Tensor:
        tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
        return torch.cat(tensors)[None] if packed else pad_sequence(tensors, batch_first=True, padding_value=padding)

    present = examples or [FILLER]
    lengths = tuple(len(example.input_ids) for example in present)
    if scores := [example.score for example in present if example.score is not None]:
        (positions,) = joined([[0] * (length - 1) + [1] for length in lengths], 0).flatten().nonzero(as_tuple=True)
        targets = torch.tensor(scores)
    else:
        labels = joined([[*example.labels[1:], IGNORED] for example in present], IGNORED).flatten()
        (positions,) = (labels != IGNORED).nonzero(as_tuple=True)
        targets = labels[positions]
    return MicroBatch(
        input_ids=joined([example.input_ids for example in present], 0).to(device),
        position_ids=joined([range(length) for length in lengths], 0).to(device) if packed else None,
        lengths=lengths,
        positions=positions.to(device),
        targets=targets.to(device),
        real=joined([[bool(examples)] * length for length in lengths], 0).flatten().to(device),
    )
