"""The tensors that a micro-batch of tokenised examples becomes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from shardplan.data.examples import IGNORED, Example
from shardplan.runtime.parallel.context import ContextGroup
from shardplan.runtime.tensors import uploaded
from shardplan.training.kernels.shared_prompts import SharedTokens

# Run by a rank that has no examples, so that it still joins every collective.
_FILLER = Example(input_ids=(0, 0), labels=(IGNORED, IGNORED))
# Sharing keeps a second copy of attention's output. With this part of a row shared, it saves more memory than that.
_LEAST_SHARED = 1 / 8


class ExampleTargets(NamedTuple):
    """What the model should predict for one example."""

    positions: torch.Tensor
    """The tokens at which it predicts, counted from the example's start."""
    values: torch.Tensor


class AnswerTable(NamedTuple):
    """What a preference objective needs besides the model's results. Tensors have a row for each preference."""

    sequence_counts: tuple[int, ...]
    """How many of the micro-batch's sequences each answer has."""
    label_counts: torch.Tensor
    references: torch.Tensor
    marks: torch.Tensor

    def to(self, device: torch.device) -> "AnswerTable":
        tensors = (uploaded(each, device) for each in (self.label_counts, self.references, self.marks))
        return AnswerTable(self.sequence_counts, *tensors)


@dataclass(frozen=True)
class MicroBatch:
    input_ids: torch.Tensor
    position_ids: torch.Tensor | None
    lengths: tuple[int, ...]
    """Of the whole sequences. The tensors have shared tokens once, and only this rank's under context parallelism."""
    positions: torch.Tensor
    """For each target, the index of the token that predicts it, in the flattened `input_ids`."""
    targets: torch.Tensor
    target_counts: tuple[int, ...]
    """How many of the targets each example has."""
    real: torch.Tensor
    """For each token of the flattened `input_ids`, how many of the sequences' it stands for. Padding has 0."""
    shared: SharedTokens | None = None
    answers: AnswerTable | None = None

    def to(self, device: torch.device) -> "MicroBatch":
        fields = dict(vars(self))
        fields |= {name: uploaded(each, device) for name, each in fields.items() if torch.is_tensor(each)}
        fields["answers"] = self.answers and self.answers.to(device)
        return MicroBatch(**fields)


def collate(examples: Sequence[Example], targets_of: Callable[[Example], ExampleTargets], packed: bool) -> MicroBatch:
    """One row of examples end to end, or a row for each. A causal model needs no mask for padding on the right."""

    def joined(rows: Sequence[Sequence[int]]) -> torch.Tensor:
        tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
        return torch.cat(tensors)[None] if packed else pad_sequence(tensors, batch_first=True)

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
        positions=torch.cat(positions),
        targets=torch.cat([each.values for each in targets]),
        target_counts=tuple(len(each.values) for each in targets),
        real=joined([[bool(examples)] * length for length in lengths]).flatten(),
    )


def with_shared_starts(row: MicroBatch, starts: Sequence[tuple[int, int]]) -> MicroBatch:
    """`starts` has, for each sequence of a packed row, an earlier one and how many tokens they start with alike."""
    assert row.position_ids is not None
    offsets = list(accumulate(row.lengths, initial=0))
    if sum(count for _, count in starts) < _LEAST_SHARED * offsets[-1]:
        return row
    originals = torch.arange(offsets[-1])
    for offset, (earlier, count) in zip(offsets, starts, strict=False):
        originals[offset : offset + count] += offsets[earlier] - offset
    kept, sources, copies = originals.unique(return_inverse=True, return_counts=True)
    return replace(
        row,
        input_ids=row.input_ids[:, kept],
        position_ids=row.position_ids[:, kept],
        positions=sources[row.positions],
        real=copies,
        shared=SharedTokens(kept, sources),
    )


def own_share(row: MicroBatch, context: ContextGroup) -> MicroBatch:
    """This rank's tokens of a packed row, and their targets. Padding has the row's highest position."""
    assert row.position_ids is not None
    tokens = row.input_ids.shape[1]
    width = context.width(tokens)
    places = context.places(tokens) - context.rank * width
    is_own = (places >= 0) & (places < width)

    def share(values: torch.Tensor, padding: int) -> torch.Tensor:
        return values.new_full((width,), padding).index_copy_(0, places[is_own], values[is_own])

    is_own_target = is_own[row.positions]
    return replace(
        row,
        input_ids=share(row.input_ids[0], padding=0)[None],
        position_ids=share(row.position_ids[0], padding=max(row.lengths) - 1)[None],
        positions=places[row.positions[is_own_target]],
        targets=row.targets[is_own_target],
        target_counts=tuple(int(each.sum()) for each in is_own_target.split(list(row.target_counts))),
        real=share(row.real, padding=0),
    )
