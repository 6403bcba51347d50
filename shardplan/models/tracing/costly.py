"""Records which of a block's tensors selective checkpointing would keep, by running its own forward context."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from torch import nn

from shardplan.models.tracing.timeline import Allocation, Timeline
from shardplan.runtime.selective_checkpointing import EagerForward
from shardplan.schemas.graph import ModelGraph


class Costly(NamedTuple):
    reached: list[Allocation]
    unreached: list[Allocation]
    """Made after the block has saved its last tensor."""


@contextmanager
def _recording_block(block: nn.Module, forward: EagerForward, found: Costly) -> Iterator[None]:
    with ExitStack() as running:

        def enter(*_: object) -> None:
            running.enter_context(forward.noting_saves())
            running.enter_context(forward)

        with block.register_forward_pre_hook(enter), block.register_forward_hook(lambda *_: running.close()):
            yield
    for kept in forward.kept.values():
        allocations = found.reached if kept.is_reached else found.unreached
        allocations += (each for each in kept.results if isinstance(each, Allocation))


@contextmanager
def recording_costly(
    model: nn.Module, graph: ModelGraph, blocks: Sequence[str], timeline: Timeline
) -> Iterator[list[Costly]]:
    """Yields a record for each block, which is filled on exit."""
    shapes = {each.shape[-2:] for each in graph.parameters if len(each.shape) > 1}
    matrices = tuple(pair for rows, columns in shapes for pair in ((rows, columns), (columns, rows)))
    records = [Costly([], []) for _ in blocks]
    with ExitStack() as stack:
        for block, found in zip(map(model.get_submodule, blocks), records, strict=True):
            stack.enter_context(_recording_block(block, EagerForward(matrices, timeline.allocation_of), found))
        yield records
