"""The modules and parameters of a model's graph."""

import math
from enum import StrEnum
from typing import Annotated, Literal

from pydantic import Field

from shardplan.schemas.base import Frozen


class Role(StrEnum):
    ATTENTION_QKV = "attention_qkv"
    ATTENTION_DENSE = "attention_dense"
    MLP_FC1 = "mlp_fc1"
    MLP_FC2 = "mlp_fc2"
    MIXER = "mixer"
    """An input projection of a state-space, convolution or linear-attention layer."""


class Linear(Frozen):
    kind: Literal["linear"] = "linear"
    name: str
    inputs: int
    outputs: int
    transposed: bool = False
    """The weight is stored as (inputs, outputs)."""
    role: Role | None = None


class Attention(Frozen):
    kind: Literal["attention"] = "attention"
    name: str
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int | None = None
    """None: as wide as the keys."""


class Experts(Frozen):
    """Fused experts: every parameter below has the expert on dim 0."""

    kind: Literal["experts"] = "experts"
    name: str
    count: int
    per_token: int
    dispatchable: bool
    """The module's forward takes (tokens, expert ids, weights), so the tokens can come from other ranks."""
    transposed: bool = False
    """The matrices are stored as (experts, inputs, outputs)."""


class Plain(Frozen):
    kind: Literal["container", "embedding", "norm", "other"]
    """A container has no forward."""
    name: str


Module = Annotated[Linear | Attention | Experts | Plain, Field(discriminator="kind")]


class Parameter(Frozen):
    name: str
    shape: tuple[int, ...]
    aliases: tuple[str, ...] = ()
    """The other names of a tied weight."""
    keep_fp32: bool = False
    """The model computes with this parameter in fp32 at any precision."""
    fixed: bool = False
    """The model never trains this parameter."""

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, *self.aliases)

    @property
    def elements(self) -> int:
        return math.prod(self.shape)
