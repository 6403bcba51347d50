"""How ranks share the work of Muon, which needs whole matrices. The runtime follows this, and the estimate counts it.

Parameters of one shape and placement form a stack of matrices, with an entry for each expert. The ranks that have
parts or copies of the same matrices each take a few of them whole, and repeat that until the stack is done.
"""

from dataclasses import dataclass

from shardplan.schemas.mesh import Axis, Mesh, copy_axes
from shardplan.schemas.plan.layout import PlannedParameter, Split

_ELEMENTS_AT_ONCE = 2**24
"""A rank orthogonalises this many elements at a time, or one matrix if that is larger."""


@dataclass(frozen=True)
class MatrixStack:
    rows: int
    columns: int
    copied_along: tuple[Axis, ...]
    splits: tuple[Split, ...]
    """Those that divide a matrix, in order, with dim 0 for its rows. Others only assign experts to ranks."""

    @classmethod
    def of(cls, parameter: PlannedParameter, mesh: Mesh) -> "MatrixStack":
        *stacked, rows, columns = parameter.shape
        split_axes = [split.axis for split in parameter.splits]
        return cls(
            rows=rows,
            columns=columns,
            copied_along=mesh.active(copy_axes(*split_axes)),
            splits=tuple(
                Split(axis=split.axis, dim=split.dim - len(stacked))
                for split in parameter.splits
                if split.dim >= len(stacked)
            ),
        )

    def sharing_ranks(self, mesh: Mesh) -> int:
        return mesh.size(*self.copied_along, *(split.axis for split in self.splits))

    def at_once(self, mesh: Mesh) -> int:
        """How many matrices the ranks take from the stack together."""
        return self.sharing_ranks(mesh) * max(_ELEMENTS_AT_ONCE // (self.rows * self.columns), 1)
