"""The optimizers: their settings, and the state that each keeps."""

import math
from typing import Annotated, Literal, NamedTuple, Self, assert_never

from pydantic import Field, Tag, model_validator

from shardplan.schemas.arithmetic import ceil_div
from shardplan.schemas.base import Count, Fraction, Frozen, NonNegative, Positive, Text, chosen_by
from shardplan.schemas.precision import DTYPE_BYTES, StoredType

VALUES_PER_SCALE = 256
"""In 8-bit state, this many consecutive values of a rank's shard share one scale."""
PIECE_ELEMENTS = {"cpu": 2**20, "cuda": 2**24}
"""Weights and state that are stored in fewer bits are expanded to fp32 in pieces of this size."""


class GroupSettings(Frozen):
    """One entry of `train.optimizer.groups`."""

    targets: Annotated[tuple[Text, ...], Field(min_length=1)]
    """Roles (embedding, head, norms, attention, mlp, ...), parts of names (lora_B, layers.0), or `re:` patterns."""
    lr: NonNegative | None = None
    lr_ratio: NonNegative | None = None
    """The rate as a multiple of the optimizer's."""
    weight_decay: NonNegative | None = None
    """It applies to all of the group's weights, vectors too."""
    adamw: bool = False
    """The group takes plain AdamW, in place of Muon or 8-bit state."""

    @model_validator(mode="after")
    def _changes_something(self) -> Self:
        if self.lr is not None and self.lr_ratio is not None:
            raise ValueError("should have lr or lr_ratio, not both")
        if self.lr is None and self.lr_ratio is None and self.weight_decay is None and not self.adamw:
            raise ValueError("should have lr, lr_ratio, weight_decay or adamw")
        return self


class _Optimizer(Frozen):
    name: str
    lr: NonNegative | None = None
    """Default: 1e-4 with an adapter, 2e-5 without."""
    weight_decay: NonNegative = 0.0
    groups: tuple[GroupSettings, ...] = ()
    """Weights with a rate or a decay of their own. A weight belongs to the first group that matches it."""
    master_weights: bool = True
    """Keep trained weights, gradients and state in fp32. Otherwise they are in bf16, with stochastic rounding."""


class Adam(_Optimizer):
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    eps: Positive = 1e-8


class AdamW(Adam):
    name: Literal["adamw"] = "adamw"


class AdamW8bit(Adam):
    """AdamW with its two moments in 8 bits, as in bitsandbytes."""

    name: Literal["adamw_8bit"]


class Muon(Adam):
    """Muon for the hidden matrices. The other weights take AdamW."""

    name: Literal["muon"]
    momentum: Fraction = 0.95
    nesterov: bool = True
    ns_steps: Annotated[Count, Field(lt=100)] = 5
    """Newton-Schulz iterations that orthogonalise each update."""
    scaling: Literal["adamw", "spectral"] = "adamw"
    """Multiplies a matrix's rate. adamw: by 0.2 sqrt(max(rows, columns)). spectral: by sqrt(outputs / inputs)."""


class Sgd(_Optimizer):
    name: Literal["sgd"]
    momentum: Fraction = 0.0


Optimizer = Annotated[
    Annotated[AdamW, Tag("name=adamw")]
    | Annotated[AdamW8bit, Tag("name=adamw_8bit")]
    | Annotated[Muon, Tag("name=muon")]
    | Annotated[Sgd, Tag("name=sgd")],
    chosen_by("name", default="adamw"),
]


class ParameterGroup(Frozen):
    """Trained parameters that the optimizer treats alike. Each is in exactly one group."""

    weight_decay: NonNegative
    lr_ratio: NonNegative = 1.0
    """Multiplies the scheduled learning rate."""
    plain_adamw: bool = False
    """The optimizer does not suit these parameters, so they take AdamW, with its `betas` and `eps`."""
    transposed: bool = False
    """Its matrices are stored as (inputs, outputs). It is set only where the update depends on that."""
    parameters: tuple[str, ...]

    def updated_by(self, optimizer: Optimizer) -> Optimizer:
        """The update rule, and its settings besides the rate and the decay."""
        if self.plain_adamw and isinstance(optimizer, Adam):
            return AdamW(betas=optimizer.betas, eps=optimizer.eps)
        return optimizer


class StateTensor(NamedTuple):
    """A tensor that the optimizer keeps for each parameter. It starts as zeros."""

    name: str
    """The key in checkpoints."""
    dtype: StoredType
    kind: Literal["values", "scales", "counter"] = "values"
    """Values have the parameter's shape, and are sharded like it. Scales belong to one rank's shard."""

    def shape(self, shard: tuple[int, ...]) -> tuple[int, ...]:
        match self.kind:
            case "values":
                return shard
            case "scales":
                return (ceil_div(math.prod(shard), VALUES_PER_SCALE),)
            case "counter":
                return ()
            case _:
                assert_never(self.kind)


MOMENTS = ("exp_avg", "exp_avg_sq")


def scales_of(moment: str) -> str:
    return f"{moment}_scales"


def state_tensors(optimizer: Optimizer, storage: StoredType) -> tuple[StateTensor, ...]:
    """For a parameter of that dtype. The runtime allocates exactly these, and the estimate counts exactly these."""
    step = StateTensor("step", "fp32", "counter")
    match optimizer:
        case AdamW():
            return step, *(StateTensor(name, storage) for name in MOMENTS)
        case AdamW8bit():
            scales = (StateTensor(scales_of(name), "fp32", "scales") for name in MOMENTS)
            return step, *(StateTensor(name, "uint8") for name in MOMENTS), *scales
        case Muon():
            return (StateTensor("momentum_buffer", storage),)
        case Sgd():
            return (StateTensor("momentum_buffer", storage),) if optimizer.momentum else ()
        case _:
            assert_never(optimizer)


def state_bytes(optimizer: Optimizer, storage: StoredType, elements: int) -> int:
    """The size of the optimizer state for a shard with that many elements."""
    tensors = state_tensors(optimizer, storage)
    return sum(DTYPE_BYTES[tensor.dtype] * math.prod(tensor.shape((elements,))) for tensor in tensors)
