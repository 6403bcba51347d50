"""Adapter schemes, as a plan resolves them against a model."""

from collections.abc import Collection, Iterable
from typing import Annotated, Literal

from pydantic import Field

from shardplan.schemas.base import Count, Fraction, Frozen, Natural, Positive, Unhashed
from shardplan.schemas.plan.packing import Packing, ValueType
from shardplan.schemas.precision import DType
from shardplan.schemas.spec.adapters import PositionStrategy, Side


class Resolved(Frozen):
    init_from: str | None = None
    merge: Annotated[bool, Unhashed.RESUMABLE] = False
    weights: tuple[str, ...] = ()
    """The weights that the adapter trains, by name in the live model."""
    ties: tuple[tuple[str, ...], ...] = ()
    """The names of each new weight that is shared."""


class FusedLayer(Frozen):
    """A linear layer that fuses several projections, such as query, key and value."""

    name: str
    widths: tuple[Count, ...]
    """The rows of each part. The pattern repeats until the layer's rows are used up."""


class ResolvedLora(Resolved):
    scheme: Literal["lora", "qlora", "sdlora"]
    rank: Count
    alpha: Positive
    dropout: Fraction
    dropout_position: Side
    rslora: bool = False
    dora: bool = False
    modules: tuple[str, ...]
    split: tuple[FusedLayer, ...] = ()
    """Modules with a pair for each of their parts."""
    same_input: tuple[tuple[str, ...], ...] = ()
    """Modules that share one A, and so one dropout mask."""
    position_strategy: PositionStrategy | None = None
    positioned: tuple[str, ...] = ()
    """Modules that get a position vector."""
    experts: tuple[str, ...] = ()
    """Parameters of fused experts. Each expert has its own pair."""
    quantized: tuple[str, ...] = ()
    quantized_from: DType | None = None
    """The dtype that the quantised layers are cast to before quantisation, and are dequantised to."""
    quantized_experts: tuple[str, ...] = ()
    """Parameters of fused experts. Each expert's matrix is quantised apart."""
    quantized_as: ValueType = "nf4"
    prequantized: bool = False
    """The values and the scales are those of a checkpoint in 4 bits."""
    double_quantized: bool = True
    """In 4 bits, whether the scales are quantised too."""

    def linear_packing(self, outputs: int, inputs: int) -> Packing:
        if self.quantized_as == "int8":
            return Packing(outputs, inputs, "int8", "fp32", values_per_scale=inputs)
        if not self.double_quantized:
            return Packing(outputs, inputs, self.quantized_as, "fp32")
        return Packing(outputs, inputs, self.quantized_as, "8bit_with_levels" if self.prequantized else "8bit")

    def expert_packing(self, rows: int, columns: int) -> Packing:
        if self.prequantized:  # a checkpoint has the gate and the up apart, each with its own groups of 8-bit scales
            return Packing(rows, columns, self.quantized_as, "fp32")
        return self.linear_packing(rows, columns)

    @property
    def drops_input(self) -> bool:
        return self.dropout > 0 and self.dropout_position == "pre"

    @property
    def drops_output(self) -> bool:
        return self.dropout > 0 and self.dropout_position == "post"

    @property
    def scale(self) -> float:
        return float(self.alpha / (self.rank**0.5 if self.rslora else self.rank))


class Scaled(Frozen):
    """A linear layer whose inputs or outputs IA3 scales."""

    name: str
    side: Literal["inputs", "outputs"]
    width: Count
    skipped: Natural = 0
    """In a fused layer, the query rows that come before each run of `width` scaled rows."""
    repeats: Count = 1


class ResolvedIa3(Resolved):
    scheme: Literal["ia3"] = "ia3"
    layers: tuple[Scaled, ...]


class ResolvedPTuning(Resolved):
    scheme: Literal["ptuning"] = "ptuning"
    virtual_tokens: Count
    embedding_dim: Count
    bottleneck_dim: Count
    width: Count
    embedding: str
    head: str


class BottleneckSite(Frozen):
    name: str
    after: str
    """The module whose output the adapter takes."""
    width: Count


class ResolvedBottleneck(Resolved):
    scheme: Literal["adapter"] = "adapter"
    rank: Count
    dropout: Fraction
    norm_position: Side | None
    position_strategy: PositionStrategy | None
    sites: tuple[BottleneckSite, ...]


class ResolvedMlpHead(Resolved):
    scheme: Literal["mlp_head"] = "mlp_head"
    width: Count
    out_features: Count
    head: str
    tunes_model: bool = False
    """The whole model is trained with it, as for a reward model with no adapter."""
    is_implied: bool = False
    """The objective added it. It has the other adapters' `init_from`, and starts anew if that folder has no head."""


class ResolvedSelective(Resolved):
    scheme: Literal["selective"] = "selective"


TOKEN_ROWS = "token_rows"
"""The module, directly below the root, that holds the trained rows."""


class TokenMatrix(Frozen):
    """A layer with a row for each token. A tied head has the embedding's `base_name` and `rows`."""

    role: Literal["embedding", "head"]
    module: str
    base_name: str
    rows: str
    """The trained weight that stands in for the tokens' rows."""


class ResolvedTokenRows(Resolved):
    """Trains the rows of a few tokens beside the spec's adapters. It follows from the tokenizer, and comes last."""

    scheme: Literal["token_rows"] = "token_rows"
    ids: tuple[Natural, ...]
    """In ascending order."""
    matrices: tuple[TokenMatrix, ...]
    only_if_labelled: bool = False
    """The spec asked for none of these tokens, so a run whose data labels none of them goes without the rows."""

    @property
    def untied_matrices(self) -> tuple[TokenMatrix, ...]:
        """The matrices, without a head that shares the embedding's rows."""
        return self.matrices[: len(self.weights)]


ResolvedAdapter = Annotated[
    ResolvedLora
    | ResolvedIa3
    | ResolvedPTuning
    | ResolvedBottleneck
    | ResolvedMlpHead
    | ResolvedSelective
    | ResolvedTokenRows,
    Field(discriminator="scheme"),
]


def token_rows_in(adapters: Iterable[ResolvedAdapter]) -> ResolvedTokenRows | None:
    return next((adapter for adapter in adapters if isinstance(adapter, ResolvedTokenRows)), None)


def qlora_in(adapters: Iterable[ResolvedAdapter]) -> ResolvedLora | None:
    return next((each for each in adapters if isinstance(each, ResolvedLora) and each.scheme == "qlora"), None)


def spec_adapters(adapters: Iterable[ResolvedAdapter]) -> tuple[ResolvedAdapter, ...]:
    """The adapters that the spec lists, which are all but the token rows."""
    return tuple(adapter for adapter in adapters if not isinstance(adapter, ResolvedTokenRows))


def scoring_head_in(adapters: Iterable[ResolvedAdapter]) -> ResolvedMlpHead | None:
    return next((adapter for adapter in adapters if isinstance(adapter, ResolvedMlpHead)), None)


def tunes_whole_model(adapters: Iterable[ResolvedAdapter]) -> bool:
    return all(isinstance(adapter, ResolvedMlpHead) and adapter.tunes_model for adapter in adapters)


def exports_whole_model(adapters: Collection[ResolvedAdapter]) -> bool:
    return tunes_whole_model(adapters) or any(adapter.merge for adapter in adapters)
