"""A weight's origin: where its initial values come from."""

from typing import Annotated, Literal

from pydantic import Field

from shardplan.schemas.base import Count, Frozen, Natural


class _NewWeight(Frozen):
    """The origin of a weight that the base model does not have, such as an adapter's."""

    @property
    def base_name(self) -> None:
        return None


class Normal(_NewWeight):
    kind: Literal["normal"] = "normal"
    mean: float = 0.0
    std: float


class Uniform(_NewWeight):
    kind: Literal["uniform"] = "uniform"
    low: float
    high: float


class Constant(_NewWeight):
    kind: Literal["constant"] = "constant"
    value: float


Distribution = Annotated[Normal | Uniform | Constant, Field(discriminator="kind")]


class Computed(_NewWeight):
    """A weight that its adapter computes from other weights, such as DoRA's magnitudes."""

    kind: Literal["computed"] = "computed"


class Stored(Frozen):
    """A weight of the base model, read from its weight files."""

    kind: Literal["stored"] = "stored"
    base_name: str
    """The weight's name before any adapter was attached."""


class InitializedByModel(Frozen):
    """A weight of the base model under `init: random`, initialised by the model's own code."""

    kind: Literal["model_init"] = "model_init"
    base_name: str
    fallback: Distribution
    """For a large weight whose initialiser cannot be applied to one shard at a time."""


BaseOrigin = Stored | InitializedByModel


class Extended(Frozen):
    """A stored weight with rows for new tokens after its own. Each new row is the mean of the stored ones."""

    kind: Literal["extended"] = "extended"
    base_name: str
    stored_rows: Count


class RowsOf(_NewWeight):
    """A copy of some rows of a matrix of the base model."""

    kind: Literal["rows"] = "rows"
    matrix: Annotated[BaseOrigin | Extended, Field(discriminator="kind")]
    matrix_rows: Count
    ids: tuple[Natural, ...]


Origin = Annotated[BaseOrigin | Extended | RowsOf | Normal | Uniform | Constant | Computed, Field(discriminator="kind")]
