"""The spec: what a user writes."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Discriminator, Field, Tag

from shardplan.schemas.base import Count, Frozen, Positive, Text
from shardplan.schemas.gpus import ComputeCapability
from shardplan.schemas.mesh import Parallel
from shardplan.schemas.objectives import AskedObjective, Sft
from shardplan.schemas.precision import Precision
from shardplan.schemas.serving import LabelledOrAuto, ServingNeeds
from shardplan.schemas.spec.adapters import Adapter, AdapterFile
from shardplan.schemas.spec.data import Data
from shardplan.schemas.spec.sharding import Sharding
from shardplan.schemas.spec.tokenizer import TokenizerSettings
from shardplan.schemas.spec.train import Train


class Model(Frozen):
    source: Text
    """A hub id, a folder, a config.json, or a lock file from `shardplan inspect`."""
    revision: Text | None = None
    """A branch, tag or commit of a hub model."""
    init: Literal["pretrained", "random"] = "pretrained"
    trust_remote_code: bool = False
    """Allow Python files from the model's repository to run."""


class Cluster(Frozen):
    nodes: Count = 1
    devices_per_node: Count = 1
    device: Text
    """cpu, h100-80gb, a100-40gb, ..."""
    memory_gib: Annotated[Positive, Field(le=2**20)] | None = None
    """Memory of one device, if it differs from the table."""
    compute_capability: ComputeCapability | None = None
    """Of a GPU that is not in the table: NVIDIA's, as in 8.6, or AMD's architecture, as in gfx942."""
    host_memory_gib: Annotated[Positive, Field(le=2**20)] | None = None
    """Memory of one node. If it is given, loading, offloading and the export must fit in it."""
    network_gbps: Annotated[Positive, Field(ge=0.001, le=2**20)] | None = None
    """Gigabits a second from one node to the others, if it differs from the table. `parallel: auto` uses it."""

    @property
    def devices(self) -> int:
        return self.nodes * self.devices_per_node


class Serving(ServingNeeds):
    prefill: LabelledOrAuto = "auto"
    """A mapping such as TEP=8, or auto for the fewest GPUs that serve the load."""
    decode: LabelledOrAuto = "auto"
    cluster: Cluster | None = None
    """Where the model is served. Default: the spec's cluster."""


def _form_of_adapters(value: object) -> str:
    if isinstance(value, AdapterFile) or (isinstance(value, Mapping) and "file" in value):
        return "form=file"
    return "form=list" if isinstance(value, list | tuple) else "form=one"


ParallelOrAuto = Annotated[
    Annotated[Parallel, Tag("form=mapping")] | Annotated[Literal["auto"], Tag("form=word")],
    Discriminator(lambda value: "form=word" if isinstance(value, str) else "form=mapping"),
]
Adapters = Annotated[
    Annotated[Adapter, Tag("form=one")]
    | Annotated[tuple[Adapter, ...], Tag("form=list")]
    | Annotated[AdapterFile, Tag("form=file")],
    Discriminator(_form_of_adapters),
]


class Spec(Frozen):
    model: Model
    cluster: Cluster
    parallel: ParallelOrAuto = "auto"
    sharding: Sharding = Sharding()
    precision: Precision = "bf16"
    """bf16 keeps trainable weights, reductions and optimizer state in fp32."""
    objective: AskedObjective = Sft()
    adapter: Adapters | None = None
    tokenizer: TokenizerSettings = TokenizerSettings()
    data: Data | None = None
    train: Train = Train()
    output: Text | None = None
    serving: Serving | None = None

    @property
    def has_training_sections(self) -> bool:
        return bool(self.model_fields_set - {"model", "cluster", "serving"})

    @property
    def adapters(self) -> tuple[tuple[str, Adapter], ...]:
        """Each adapter with its dotted place in the spec."""
        if isinstance(self.adapter, tuple):
            return tuple((f"adapter.{index}", adapter) for index, adapter in enumerate(self.adapter))
        return () if self.adapter is None or isinstance(self.adapter, AdapterFile) else (("adapter", self.adapter),)

    @property
    def degrees(self) -> Parallel:
        """The degrees that the user fixed: all 1 where the compiler chooses."""
        return self.parallel if isinstance(self.parallel, Parallel) else Parallel()
