"""x"""

from typing import Annotated, Literal

from pydantic import Field

from shardplan.schemas.base import Frozen


class Normal(Frozen):
    kind: Literal["normal"] = "normal"
    mean: float = 0.0
    std: float


class Uniform(Frozen):
    kind: Literal["uniform"] = "uniform"
    low: float
    high: float


class Constant(Frozen):
    kind: Literal["constant"] = "constant"
    value: float


Distribution = Annotated[Normal | Uniform | Constant, Field(discriminator="kind")]
