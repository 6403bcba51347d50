"""What a module of fused experts finds in place of a weight that is stored quantised."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn.functional import linear

from shardplan.runtime.adapters.packing import unpack
from shardplan.runtime.grouped_experts import ByExpert, moved
from shardplan.schemas.plan.packing import Packing

_MATMULS = (torch.bmm, torch.matmul, torch.Tensor.bmm, torch.Tensor.matmul, torch.Tensor.__matmul__)


def _times_transposed(rows: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
    return rows @ matrices.mT


@dataclass(frozen=True)
class PackedMatrices:
    """A matrix for each expert. A product with them dequantises them for the moment, and again for its gradient.

    A model's own code may also pick an expert, or transpose them. Any other use gets a dequantised tensor.
    """

    packed: torch.Tensor
    """A row of bytes for each expert."""
    packing: Packing
    dtype: torch.dtype
    factors: tuple[torch.Tensor, torch.Tensor] | None = None
    """Their product is added to the matrices."""
    is_transposed: bool = False
    is_one_expert: bool = False

    @property
    def shape(self) -> torch.Size:
        rows, columns = self.packing.rows, self.packing.columns
        experts = () if self.is_one_expert else (len(self.packed),)
        return torch.Size((*experts, columns, rows) if self.is_transposed else (*experts, rows, columns))

    @property
    def mT(self) -> "PackedMatrices":
        factors = (self.factors[1].mT, self.factors[0].mT) if self.factors else None
        return PackedMatrices(
            self.packed, self.packing, self.dtype, factors, not self.is_transposed, self.is_one_expert
        )

    def _frozen(self, after: torch.Tensor | None = None) -> torch.Tensor:
        matrices = unpack(self.packed, self.packing, self.dtype, after)
        if self.is_one_expert:
            matrices = matrices[0]
        return matrices.mT if self.is_transposed else matrices

    def dequantized(self) -> torch.Tensor:
        return self._frozen() + self.factors[0] @ self.factors[1] if self.factors else self._frozen()

    def applied_to(self, rows: torch.Tensor, multiply: ByExpert = _times_transposed) -> torch.Tensor:
        """`multiply(rows, matrices)`, for matrices of (outputs, inputs)."""

        def forward(values: torch.Tensor) -> torch.Tensor:
            return multiply(values, self._frozen(after=values))

        def backward(upstream: torch.Tensor) -> torch.Tensor:
            return multiply(upstream.contiguous(), self._frozen(after=upstream).mT)

        result = moved(rows, forward, backward)
        return result + multiply(multiply(rows, self.factors[1]), self.factors[0]) if self.factors else result

    def transpose(self, first: int, second: int) -> "PackedMatrices | torch.Tensor":
        dims = len(self.shape)
        if {first % dims, second % dims} == {dims - 2, dims - 1}:
            return self.mT
        return self.dequantized().transpose(first, second)

    def __getitem__(self, index: Any) -> "PackedMatrices | torch.Tensor":
        is_number = isinstance(index, int) or (isinstance(index, torch.Tensor) and index.ndim == 0)
        if self.is_one_expert or not is_number:
            return self.dequantized()[index]
        factors = (self.factors[0][index], self.factors[1][index]) if self.factors else None
        return replace(self, packed=self.packed[index][None], factors=factors, is_one_expert=True)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(name)
        return getattr(self.dequantized(), name)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        def plain(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return type(value)(map(plain, value))
            return value.dequantized() if isinstance(value, cls) else value

        match args:
            case (torch.Tensor() as rows, PackedMatrices() as matrices) if func is linear and not kwargs:
                return matrices.applied_to(rows)
            case (torch.Tensor() as rows, PackedMatrices() as matrices) if func in _MATMULS and not kwargs:
                return matrices.mT.applied_to(rows)
        return func(*plain(args), **{name: plain(value) for name, value in (kwargs or {}).items()})
