"""x"""

import math
from collections.abc import Iterable
from enum import StrEnum

from shardplan.schemas.base import Count, Frozen


class Axis(StrEnum):
    """An axis of the device mesh. A tensor has dims; a mesh has axes."""

    REPLICATE = "replicate"
    SHARD = "shard"
    TENSOR = "tensor"
    EXPERT_SHARD = "expert_shard"
    EXPERT = "expert"


# Two views of the same devices, outermost axis first.
DENSE_VIEW = (Axis.REPLICATE, Axis.SHARD, Axis.TENSOR)
EXPERT_VIEW = (Axis.REPLICATE, Axis.EXPERT_SHARD, Axis.EXPERT)
# Ranks that differ along these axes see different examples.
DATA_AXES = (Axis.REPLICATE, Axis.SHARD)


class Parallel(Frozen):
    replicate: Count = 1
    shard: Count = 1
    tensor: Count = 1
    expert: Count = 1


class Mesh(Frozen):
    replicate: Count
    shard: Count
    tensor: Count
    expert_shard: Count
    expert: Count

    def size(self, *axes: Axis) -> int:
        return math.prod(getattr(self, axis) for axis in axes)

    def active(self, axes: Iterable[Axis]) -> tuple[Axis, ...]:
        return tuple(axis for axis in axes if self.size(axis) > 1)

    @property
    def devices(self) -> int:
        return self.replicate * self.shard * self.tensor

    def coordinates(self, rank: int) -> dict[Axis, int]:
        replica, within = divmod(rank, self.shard * self.tensor)
        return {
            Axis.REPLICATE: replica,
            Axis.SHARD: within // self.tensor,
            Axis.TENSOR: within % self.tensor,
            Axis.EXPERT_SHARD: within // self.expert,
            Axis.EXPERT: within % self.expert,
        }
