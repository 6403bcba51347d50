"""The bytes of one parameter, and of one unit, on the fullest rank."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from shardplan.schemas.mesh import LAYER_AXES, Axis, Mesh
from shardplan.schemas.plan.layout import PlannedParameter, ShardedUnit, Unit
from shardplan.schemas.precision import DTYPE_BYTES, PrecisionPolicy

FP32 = DTYPE_BYTES["fp32"]


@dataclass(frozen=True)
class LocalParameter:
    """A parameter's elements on a rank."""

    parameter: PlannedParameter
    stored: int
    """Padded, as FSDP pads every shard to the size of the first."""
    used: int
    """Once gathered, without padding."""
    in_gradient: int

    @classmethod
    def of(cls, parameter: PlannedParameter, mesh: Mesh, has_whole_gradient: bool) -> "LocalParameter":
        stored, used = list(parameter.shape), list(parameter.shape)
        for split in parameter.splits:
            stored[split.dim] = -(-stored[split.dim] // mesh.size(split.axis))
            if split.axis in LAYER_AXES:
                used[split.dim] = stored[split.dim]
        in_gradient = parameter.elements if has_whole_gradient else math.prod(used)
        return cls(parameter, math.prod(stored), math.prod(used), in_gradient * parameter.trainable)

    @property
    def stored_bytes(self) -> int:
        return self.stored * DTYPE_BYTES[self.parameter.dtype]

    @property
    def is_cast_on_use(self) -> bool:
        return self.parameter.unit is None and self.parameter.dtype != self.parameter.compute_dtype

    @property
    def gradient_bytes(self) -> int:
        """As the backward pass makes it."""
        return self.in_gradient * DTYPE_BYTES[self.parameter.compute_dtype]


@dataclass(frozen=True)
class UnitBytes:
    """Without its name, so that the units of like blocks compare equal."""

    axis: Axis
    shards: int
    weights: int
    """Gathered, in the compute dtype."""
    regrouped: int
    """Those of them that are cut along another dim than the first, and so copied once more."""
    gradients: int
    accumulated: int
    """The gradients in the reduction dtype, as they add up between micro-batches."""
    largest_gradient: int
    reduced: int
    """The gradients as they enter the reduction: padded, and in its dtype."""
    is_replicated: bool
    frees_after_forward: bool

    @classmethod
    def of(cls, unit: Unit, owned: Sequence[LocalParameter], mesh: Mesh, dtypes: PrecisionPolicy) -> "UnitBytes":
        reduction_bytes = DTYPE_BYTES[dtypes.reduction]
        shards = mesh.size(unit.axes[-1]) if isinstance(unit, ShardedUnit) else 1
        return cls(
            axis=unit.axes[-1],
            shards=shards,
            weights=shards * sum(each.stored * DTYPE_BYTES[each.parameter.compute_dtype] for each in owned),
            regrouped=sum(
                each.used * DTYPE_BYTES[each.parameter.compute_dtype]
                for each in owned
                if any(split.dim and split.axis in unit.axes for split in each.parameter.splits)
            ),
            accumulated=reduction_bytes * sum(each.in_gradient for each in owned),
            gradients=sum(each.gradient_bytes for each in owned),
            largest_gradient=max(each.gradient_bytes for each in owned),
            reduced=shards * reduction_bytes * sum(each.stored for each in owned if each.parameter.trainable),
            is_replicated=not isinstance(unit, ShardedUnit),
            frees_after_forward=isinstance(unit, ShardedUnit) and unit.reshard_after_forward,
        )
