"""The device mesh. Every list of axes, and every size, stride and coordinate, derives from the table here."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Literal, get_args

from pydantic import Field

from shardplan.schemas.base import Count, Frozen


class Axis(StrEnum):
    """An axis of the device mesh. A tensor has dims; a mesh has axes."""

    PIPELINE = "pipeline"
    REPLICATE = "replicate"
    SHARD = "shard"
    CONTEXT = "context"
    SHARD_CONTEXT = "shard_context"
    TENSOR = "tensor"
    EXPERT_SHARD = "expert_shard"
    EXPERT = "expert"


ViewName = Literal["dense", "joined", "expert"]
"""The mesh has three views of the same devices. `dense` has the axes that a spec gives. Under context parallelism,
weights are sharded in `joined`, where shard and context are one axis. Under expert parallelism, experts are
in `expert`.
"""
_EVERY_VIEW: tuple[ViewName, ...] = get_args(ViewName)


@dataclass(frozen=True)
class AxisRole:
    """What differs between the ranks along one axis."""

    views: tuple[ViewName, ...]
    abbreviation: str
    sees_other_examples: bool = False
    """Data parallelism: each rank gets its own share of the step's examples."""
    sees_other_tokens: bool = False
    """Context parallelism: each rank gets its own share of the same examples' tokens."""
    has_other_blocks: bool = False
    """Pipeline parallelism: each rank has only its own stages of the model."""
    sums_gradients: bool = False
    """Each rank computes a part of the loss, so the gradients of a weight are summed along the axis."""
    is_fsdp: bool = False
    """FSDP shards the weights along the axis, and all-gathers them for each use."""
    splits_layers: bool = False
    """Each rank computes a part of a layer from weights that stay split, so the ranks communicate in every block."""


# Outermost first: neighbouring ranks differ along the last axis of a view.
AXES = {
    Axis.PIPELINE: AxisRole(_EVERY_VIEW, "pp", has_other_blocks=True),
    Axis.REPLICATE: AxisRole(_EVERY_VIEW, "rep", sees_other_examples=True, sums_gradients=True),
    Axis.SHARD: AxisRole(("dense",), "shard", sees_other_examples=True, sums_gradients=True, is_fsdp=True),
    Axis.CONTEXT: AxisRole(("dense",), "cp", sees_other_tokens=True, sums_gradients=True),
    Axis.SHARD_CONTEXT: AxisRole(("joined",), "shard-cp", sums_gradients=True, is_fsdp=True),
    Axis.TENSOR: AxisRole(("dense", "joined"), "tp", splits_layers=True),
    Axis.EXPERT_SHARD: AxisRole(("expert",), "eshard", sums_gradients=True, is_fsdp=True),
    Axis.EXPERT: AxisRole(("expert",), "ep", splits_layers=True),
}

View = tuple[Axis, ...]
DENSE_VIEW: View = tuple(axis for axis, role in AXES.items() if "dense" in role.views)
JOINED_VIEW: View = tuple(axis for axis, role in AXES.items() if "joined" in role.views)
EXPERT_VIEW: View = tuple(axis for axis, role in AXES.items() if "expert" in role.views)
DATA_AXES = tuple(axis for axis in DENSE_VIEW if AXES[axis].sees_other_examples)
FSDP_AXES = tuple(axis for axis, role in AXES.items() if role.is_fsdp)
LAYER_AXES = tuple(axis for axis, role in AXES.items() if role.splits_layers)
TOKEN_AXES = tuple(axis for axis, role in AXES.items() if role.sees_other_tokens)
# The axes that communicate in every block. The other FSDP axes regroup ranks that the dense axes already count.
BLOCK_AXES = (*(axis for axis in FSDP_AXES if axis in DENSE_VIEW), *TOKEN_AXES, *LAYER_AXES)
# The dense axes whose ranks the expert view arranges in another way.
REGROUPED_AXES = tuple(axis for axis in DENSE_VIEW if axis not in EXPERT_VIEW)


def view_of(*axes: Axis) -> View:
    """The view that has all of these axes. The dense one, if several do."""
    if all(axis in DENSE_VIEW for axis in axes):
        return DENSE_VIEW
    return JOINED_VIEW if Axis.SHARD_CONTEXT in axes else EXPERT_VIEW


def copy_axes(*split_axes: Axis) -> tuple[Axis, ...]:
    """The axes along which the ranks have the same shard of a weight that is split along these."""
    return tuple(axis for axis in view_of(*split_axes) if axis not in split_axes and not AXES[axis].has_other_blocks)


def gradient_axes(view: View) -> tuple[Axis, ...]:
    """The axes over which the gradients of that view's weights are summed."""
    return tuple(axis for axis in view if AXES[axis].sums_gradients)


LOSS_AXES = gradient_axes(DENSE_VIEW)
"""The step's loss is the sum of the ranks' losses along these axes. In a pipeline, the last stage has them."""


# Plans and reports name such an axis only if the job uses it.
_RareDegree = Annotated[Count, Field(exclude_if=lambda degree: degree == 1)]


class Parallel(Frozen):
    """The degree of each kind of parallelism. `replicate` and `shard` together are HSDP."""

    replicate: Count = 1
    shard: Count = 1
    context: _RareDegree = 1
    tensor: Count = 1
    expert: Count = 1
    pipeline: _RareDegree = 1

    @property
    def shard_context(self) -> int:
        return self.shard * self.context

    @property
    def fsdp_axis(self) -> Axis:
        """The axis along which FSDP shards all but the experts that expert parallelism splits."""
        return Axis.SHARD_CONTEXT if self.context > 1 else Axis.SHARD

    def size(self, *axes: Axis) -> int:
        size = 1
        for axis in axes:  # a plain loop, since this runs several times for each parameter of a plan
            size *= getattr(self, axis)
        return size

    @property
    def devices(self) -> int:
        return self.size(*DENSE_VIEW)

    @property
    def data_ranks(self) -> int:
        """The data-parallel world size."""
        return self.size(*DATA_AXES)

    @property
    def model_shards(self) -> int:
        """The number of ranks that one replica of the model is spread over."""
        return self.devices // self.replicate

    @property
    def expert_span(self) -> int:
        """The number of ranks that one replica of the experts is spread over. The expert degree must divide it."""
        return self.size(*REGROUPED_AXES)


class Mesh(Parallel):
    """The degrees, with the one axis that follows from the others."""

    expert_shard: Count

    @classmethod
    def of(cls, parallel: Parallel) -> "Mesh":
        return cls(**dict(parallel), expert_shard=parallel.expert_span // parallel.expert)

    def active(self, axes: Iterable[Axis]) -> tuple[Axis, ...]:
        """The given axes that have more than one rank."""
        return tuple([axis for axis in axes if getattr(self, axis) > 1])

    @property
    def used_axes(self) -> tuple[Axis, ...]:
        """The axes with more than one rank. The expert view's axes count only under expert parallelism."""
        return self.active(dict.fromkeys((*DENSE_VIEW, *EXPERT_VIEW)) if self.expert > 1 else DENSE_VIEW)

    @property
    def is_sharded(self) -> bool:
        """Whether FSDP shards any weight."""
        return self.shard_context > 1 or (self.expert > 1 and self.expert_shard > 1)

    def stride(self, axis: Axis) -> int:
        """The difference in rank between neighbours along the axis."""
        view = view_of(axis)
        return self.size(*view[view.index(axis) + 1 :])

    def span(self, axis: Axis) -> int:
        """The length of the run of consecutive ranks that a process group along the axis lies in."""
        return self.stride(axis) * self.size(axis)

    def coordinates(self, rank: int) -> dict[Axis, int]:
        return {axis: rank // self.stride(axis) % self.size(axis) for axis in AXES}

    def data_rank(self, rank: int) -> int:
        """The data-parallel rank, from 0 to `data_ranks` - 1."""
        coordinates = self.coordinates(rank)
        share = 0
        for axis in DATA_AXES:
            share = share * self.size(axis) + coordinates[axis]
        return share
