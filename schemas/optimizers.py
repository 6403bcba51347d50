"""The optimizers: their settings, and the state that each keeps."""

from typing import Annotated, Literal, NamedTuple, assert_never

from pydantic import Tag

from shardplan.schemas.base import Fraction, Frozen, NonNegative, Positive, chosen_by
from shardplan.schemas.precision import DTYPE_BYTES, DType, StoredType


class AdamW(Frozen):
    name: Literal["adamw"] = "adamw"
    lr: NonNegative | None = None
    """Default: 1e-4 with an adapter, 2e-5 without."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    eps: Positive = 1e-8
    weight_decay: NonNegative = 0.0


class Sgd(Frozen):
    name: Literal["sgd"]
    lr: NonNegative | None = None
    momentum: Fraction = 0.0
    weight_decay: NonNegative = 0.0


Optimizer = Annotated[
    Annotated[AdamW, Tag("name=adamw")] | Annotated[Sgd, Tag("name=sgd")], chosen_by("name", default="adamw")
]


class ParameterGroup(Frozen):
    """Trained parameters that the optimizer treats alike. Each is in exactly one group."""

    weight_decay: NonNegative
    parameters: tuple[str, ...]


class StateTensor(NamedTuple):
    """A tensor that the optimizer keeps for each parameter. It starts as zeros."""

    name: str
    """The key in torch's optimizer state, which checkpoints also use."""
    dtype: StoredType
    is_scalar: bool = False
    """A tensor that is not a scalar has the parameter's shape, and is sharded like the parameter."""


def state_tensors(optimizer: Optimizer, storage: DType) -> tuple[StateTensor, ...]:
    """The runtime allocates exactly these, and the memory estimate counts exactly these."""
    match optimizer:
        case AdamW():
            step = StateTensor("step", "fp32", is_scalar=True)
            return step, StateTensor("exp_avg", storage), StateTensor("exp_avg_sq", storage)
        case Sgd():
            return (StateTensor("momentum_buffer", storage),) if optimizer.momentum else ()
        case _:
            assert_never(optimizer)


def state_bytes(optimizer: Optimizer, storage: DType, parameters: int, elements: int) -> int:
    """The size of the optimizer state for `parameters` tensors with `elements` elements in total."""
    return sum(
        DTYPE_BYTES[tensor.dtype] * (parameters if tensor.is_scalar else elements)
        for tensor in state_tensors(optimizer, storage)
    )
