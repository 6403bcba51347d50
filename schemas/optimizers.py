"""x"""

from typing import Annotated, Literal

from pydantic import Tag

from shardplan.schemas.base import Fraction, Frozen, NonNegative, Positive, chosen_by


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
