"""Where each parameter lives: the mesh, the units and the placements of a plan."""

import math
from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt

from shardplan.schemas.arithmetic import ceil_div
from shardplan.schemas.base import Frozen, Natural, Positive
from shardplan.schemas.mesh import Axis, Mesh
from shardplan.schemas.origins import Origin
from shardplan.schemas.plan.pipeline import Pipeline
from shardplan.schemas.precision import StoredType

GATHER_PIECE_BYTES = 2**28
"""The export gathers a weight in pieces of this size, or of one row if that is larger."""
EXPORT_FILE_BYTES = 2**31
"""The export starts another weight file once it has gathered this much."""

Box = tuple[range, ...]
"""The part of a tensor that is local to one rank: a range on each dim."""


def piece_of(span: range, pieces: int, place: int) -> range:
    """A split works like `torch.chunk`: equal pieces, then a short one, then empty ones."""
    size = ceil_div(len(span), pieces)
    return span[size * place : size * (place + 1)]


class Split(Frozen):
    axis: Axis
    dim: Natural


class PlannedParameter(Frozen):
    name: str
    """The name in the live model, adapters attached."""
    shape: tuple[NonNegativeInt, ...]
    origin: Origin
    """An adapter's `init_from` replaces the values of the weights that it trains."""
    dtype: StoredType
    """As stored."""
    compute_dtype: StoredType
    unpacked: tuple[Natural, ...] | None = None
    """For a quantised weight, its shape in the base model. `shape` then counts its bytes, for each expert if any."""
    trainable: bool
    unit: str | None
    """None: no unit manages it, and it is not sharded."""
    splits: tuple[Split, ...]
    """Applied in order. The parameter is replicated along every other axis."""
    summed_over: tuple[Axis, ...]
    """Axes over which its gradient is summed once per step, besides what its unit reduces.

    Along the pipeline axis, that is between the first and the last stage, which both have the weight.
    """
    norm_group: str | None

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def box(self, mesh: Mesh, coordinates: Mapping[Axis, int]) -> Box:
        """The rank's shard."""
        ranges = [range(size) for size in self.shape]
        for split in self.splits:
            ranges[split.dim] = piece_of(ranges[split.dim], mesh.size(split.axis), coordinates[split.axis])
        return tuple(ranges)


class _Unit(Frozen):
    name: str
    modules: Annotated[tuple[str, ...], Field(min_length=1)]
    """The root is the empty name. In a pipeline, each stage has a root of its own."""
    axes: tuple[Axis, ...]
    """The mesh that its gradients are summed over."""
    gradient_divisor: Positive
    """Applied to that sum. It is 1, because the loss is already divided by the step's global label count."""
    defer_reduction: bool = False
    """The unit stays all-gathered, and accumulates unsharded gradients, until the step's last micro-batch."""


class ShardedUnit(_Unit):
    kind: Literal["fully_shard"] = "fully_shard"
    reshard_after_forward: bool


class ReplicatedUnit(_Unit):
    kind: Literal["replicate"] = "replicate"


Unit = Annotated[ShardedUnit | ReplicatedUnit, Field(discriminator="kind")]
ROOT_UNIT = "<root>"

TensorStyle = Literal[
    "colwise",
    "colwise_gather_output",
    "rowwise",
    "rowwise_split_input",
    "embedding_rowwise",
    "embedding_colwise",
    "mla_kv_a_proj",
    "local_params",
]


class Styled(Frozen):
    """A tensor-parallel style on one module or parameter."""

    name: str
    style: TensorStyle


class Sublayer(Frozen):
    """A part of a block that runs on all the tokens, such as its attention or its MLP."""

    name: str
    scattered_by: str | None
    """Its last layer, which reduce-scatters the output. None: it runs as it would unsplit, and its output is cut."""


class SequenceSplit(Frozen):
    """Outside their sublayers, these blocks work on a share of the tokens: one for each rank along the tensor axis."""

    blocks: Annotated[tuple[str, ...], Field(min_length=1)]
    sublayers: tuple[Sublayer, ...]
    dropouts: tuple[str, ...] = ()
    """Dropout modules that act on a share."""

    @property
    def scattering(self) -> set[str]:
        """The sublayers that end with a reduce-scatter."""
        return {sublayer.name for sublayer in self.sublayers if sublayer.scattered_by}

    @property
    def returning_shares(self) -> set[str]:
        """The modules that take all the tokens, or gather them, and return a share."""
        return {name for sublayer in self.sublayers for name in (sublayer.name, sublayer.scattered_by) if name}


class NormGroup(Frozen):
    """Trained parameters whose share of the gradient norm is reduced over the same axes."""

    name: str
    kind: Literal["dense", "expert", "replicated"]
    axes: tuple[Axis, ...]
    """The axes that shard these parameters. Along the other axes they are replicated, and count once."""
    elements: Natural


class Layout(Frozen):
    mesh: Mesh
    cpu_offload: bool
    units: tuple[Unit, ...]
    """In wrapping order: children before parents, the root last."""
    ties: tuple[tuple[str, ...], ...]
    """The names of each shared weight. The first is the one in `parameters`."""
    tensor_styles: tuple[Styled, ...]
    sequence: SequenceSplit | None = None
    pipeline: Pipeline | None = None
    grouped_experts: tuple[str, ...]
    """Experts modules that run as grouped matmuls."""
    dispatched_experts: tuple[str, ...]
    """The grouped experts that are split over the expert axis."""
    checkpointed: tuple[str, ...]
    """Blocks with activation checkpointing."""
    selectively_checkpointed: tuple[str, ...] = ()
    """Other blocks, which keep the results of costly operators and recompute the rest."""
    offloaded: tuple[str, ...] = ()
    """Blocks, in order, whose saved activations wait in host memory. Those of a stage's last one stay."""
    compiled: tuple[str, ...] = ()
    """Blocks that run through `torch.compile`, in a run of at least `compile_from_tokens`."""
    compile_from_tokens: Natural = 0
    norm_groups: tuple[NormGroup, ...]
    parameters: tuple[PlannedParameter, ...]

    def by_stage(self, blocks: tuple[str, ...]) -> list[tuple[str, ...]]:
        """These blocks, for each pipeline stage that has any of them."""
        stages = self.pipeline.stages if self.pipeline else (blocks,)
        return list(filter(None, (tuple(block for block in stage if block in blocks) for stage in stages)))

    def stages_by_parameter(self) -> dict[str, set[int]]:
        """The pipeline stages that have each parameter. Without a pipeline, the whole model is stage 0."""
        if self.pipeline is None:
            return {each.name: {0} for each in self.parameters}
        aliases = {tie[0]: tie for tie in self.ties}
        return {each.name: self.pipeline.stages_using(aliases.get(each.name, [each.name])) for each in self.parameters}

    def local_stages(self, coordinates: Mapping[Axis, int]) -> range:
        if self.pipeline is None:
            return range(1)
        return range(coordinates[Axis.PIPELINE], len(self.pipeline.stages), self.mesh.pipeline)

    def local_parameters(self, coordinates: Mapping[Axis, int]) -> tuple[PlannedParameter, ...]:
        """The parameters of which a rank has a shard: those of its pipeline stages."""
        if self.pipeline is None:
            return self.parameters
        stages, local = self.stages_by_parameter(), self.local_stages(coordinates)
        return tuple(each for each in self.parameters if not stages[each.name].isdisjoint(local))
