"""The bytes of one parameter, and of one unit, on the rank with the largest shards."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from shardplan.schemas.arithmetic import ceil_div
from shardplan.schemas.mesh import LAYER_AXES, Axis, Mesh
from shardplan.schemas.plan.layout import PlannedParameter, ShardedUnit, Unit
from shardplan.schemas.precision import DTYPE_BYTES, PrecisionPolicy

FP32 = DTYPE_BYTES["fp32"]


@dataclass(frozen=True)
class LocalParameter:
    """A parameter's elements on a rank."""

    parameter: PlannedParameter
    stored: int
    """In the local shard, which FSDP pads to the size of the first rank's."""
    gathered: int
    """After FSDP's all-gather, without padding."""
    in_gradient: int
    """In the gradient, before it is reduced."""

    @classmethod
    def of(cls, parameter: PlannedParameter, mesh: Mesh) -> "LocalParameter":
        stored_shape = list(parameter.shape)
        gathered_shape = list(parameter.shape)
        for split in parameter.splits:
            stored_shape[split.dim] = ceil_div(stored_shape[split.dim], mesh.size(split.axis))
            if split.axis in LAYER_AXES:
                gathered_shape[split.dim] = stored_shape[split.dim]
        gathered = math.prod(gathered_shape)
        return cls(parameter, math.prod(stored_shape), gathered, gathered if parameter.trainable else 0)

    @property
    def gathered_values(self) -> int:
        """As `gathered`, which for a quantised weight counts bytes."""
        unpacked = self.parameter.unpacked
        return math.prod(unpacked) * self.gathered // self.parameter.elements if unpacked else self.gathered

    @property
    def stored_bytes(self) -> int:
        return self.stored * DTYPE_BYTES[self.parameter.dtype]

    @property
    def is_cast_on_use(self) -> bool:
        return self.parameter.unit is None and self.parameter.dtype != self.parameter.compute_dtype

    @property
    def gradient_bytes(self) -> int:
        """In the compute dtype, before the gradient is reduced."""
        return self.in_gradient * DTYPE_BYTES[self.parameter.compute_dtype]


@dataclass(frozen=True)
class UnitBytes:
    """An FSDP unit's sizes. It has no name, so that the units of identical blocks compare equal."""

    axis: Axis
    shards: int
    weights: int
    """All-gathered, in the compute dtype."""
    reordered: int
    """The weights that are sharded on a dim other than 0, which FSDP copies once more after the all-gather."""
    gradients: int
    accumulated: int
    """The gradients in the reduction dtype, as they accumulate over micro-batches."""
    largest_gradient: int
    reduced: int
    """The gradients as they enter the reduction: padded, and in its dtype."""
    kept: int
    """This rank's shard of the reduced gradients, as it waits for the optimizer."""
    is_replicated: bool
    reshard_after_forward: bool

    @classmethod
    def of(cls, unit: Unit, owned: Sequence[LocalParameter], mesh: Mesh, dtypes: PrecisionPolicy) -> "UnitBytes":
        reduction_bytes = DTYPE_BYTES[dtypes.reduction]
        shards = mesh.size(unit.axes[-1]) if isinstance(unit, ShardedUnit) else 1
        trained = sum(each.stored for each in owned if each.parameter.trainable)
        # Until replicas have summed a gradient, it stays in the reduction dtype.
        kept_bytes = reduction_bytes if mesh.replicate > 1 else DTYPE_BYTES[dtypes.storage]
        return cls(
            axis=unit.axes[-1],
            shards=shards,
            weights=shards * sum(each.stored * DTYPE_BYTES[each.parameter.compute_dtype] for each in owned),
            reordered=sum(
                each.gathered * DTYPE_BYTES[each.parameter.compute_dtype]
                for each in owned
                if any(split.dim and split.axis in unit.axes for split in each.parameter.splits)
            ),
            accumulated=reduction_bytes * sum(each.in_gradient for each in owned),
            gradients=sum(each.gradient_bytes for each in owned),
            largest_gradient=max(each.gradient_bytes for each in owned),
            reduced=shards * reduction_bytes * trained,
            kept=kept_bytes * trained,
            is_replicated=not isinstance(unit, ShardedUnit),
            reshard_after_forward=isinstance(unit, ShardedUnit) and unit.reshard_after_forward,
        )
