"""A pipeline's stages, and the shape of its schedule. The runtime follows this, and the estimate counts it."""

from collections.abc import Iterable
from functools import cached_property
from typing import Annotated, NamedTuple

from pydantic import Field

from shardplan.schemas.arithmetic import ceil_div
from shardplan.schemas.base import Count, Frozen, Natural
from shardplan.schemas.names import enclosing

# With this many micro-batches for each rank, any schedule is at its fullest while every stage has gradients.
ROUNDS_TO_FILL = 3


class Pipeline(Frozen):
    """Stage `s` is on the ranks at `s % degree` along the pipeline axis. Several stages on a rank are interleaved."""

    stages: Annotated[tuple[Annotated[tuple[str, ...], Field(min_length=1)], ...], Field(min_length=2)]
    """The blocks of each stage, in order."""
    stem: tuple[str, ...]
    """The modules and weights that the first stage uses before its blocks. It also has any that nothing uses."""
    tail: tuple[str, ...]
    """Those that the last stage uses after its blocks."""
    block_results: Natural
    """The length of the tuple that a block returns. 0: it returns only its hidden states."""
    micro_batches: Count
    """A step with enough examples is split into at least this many, however short they are."""

    @cached_property
    def _stage_of_block(self) -> dict[str, int]:
        return {block: stage for stage, blocks in enumerate(self.stages) for block in blocks}

    def stages_using(self, names: Iterable[str]) -> set[int]:
        """The stages that use a module, or a weight with these names."""
        found = set()
        for name in names:
            if block := enclosing(name, self._stage_of_block):
                found.add(self._stage_of_block[block])
                continue
            is_in_tail = enclosing(name, self.tail) is not None
            if is_in_tail:
                found.add(len(self.stages) - 1)
            if not is_in_tail or enclosing(name, self.stem):
                found.add(0)
        return found


class PipelineSchedule(NamedTuple):
    """1F1B: after some forward passes to fill the pipeline, a rank alternates one forward and one backward pass."""

    ranks: int
    stages_per_rank: int
    micro_batches: int

    @property
    def places(self) -> int:
        """An interleaved rank takes `ranks` micro-batches through one of its stages, and then through the next.

        The last such round may have empty places.
        """
        return ceil_div(self.micro_batches, self.ranks) * self.ranks

    def warm_up(self, rank: int) -> int:
        """How many forward passes a rank runs before it starts to alternate, empty places included."""
        later_ranks = self.ranks - 1 - rank
        if self.stages_per_rank == 1:
            return later_ranks
        return (self.stages_per_rank - 1) * self.ranks + 2 * later_ranks

    def in_flight(self, rank: int) -> int:
        """The most forward passes, each of one stage, whose activations a rank has at once."""
        return min(self.warm_up(rank) + 1, self.stages_per_rank * self.micro_batches)
