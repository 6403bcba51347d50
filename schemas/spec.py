"""The spec: what a user writes."""

import math
from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, PlainSerializer, Tag, model_validator

from shardplan.schemas.adapters import Adapter, AdapterFile
from shardplan.schemas.base import Count, DType, Fraction, Frozen, Natural, NonNegative, Positive, Rule, Text, chosen_by
from shardplan.schemas.serving import LabelledOrAuto, ServingNeeds


def _rules_from_mapping(value: object) -> object:
    if isinstance(value, Mapping):
        return tuple({"pattern": pattern, "value": str(setting)} for pattern, setting in value.items())
    if isinstance(value, tuple):
        return value
    raise ValueError("should map names to settings, as in {model.layers.*: keep_full_weight}")


Rules = Annotated[
    tuple[Rule, ...],
    BeforeValidator(_rules_from_mapping, json_schema_input_type=dict[str, str | int]),
    PlainSerializer(lambda rules: {rule.pattern: rule.value for rule in rules}),
]


def _spell_infinity(value: object) -> object:
    return "inf" if value == math.inf else value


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
    host_memory_gib: Annotated[Positive, Field(le=2**20)] | None = None
    """Memory of one node. If it is given, loading, offloading and the export must fit in it."""
    network_gbps: Annotated[Positive, Field(ge=0.001, le=2**20)] | None = None
    """Gigabits a second from one node to the others, if it differs from the table. It steers `parallel: auto`."""

    @property
    def devices(self) -> int:
        return self.nodes * self.devices_per_node


class Parallel(Frozen):
    replicate: Count = 1
    shard: Count = 1
    tensor: Count = 1
    expert: Count = 1


class Sharding(Frozen):
    """Overrides of what the model declares. `*` stands for a layer number."""

    units: Rules = ()
    """Module name to free_full_weight or keep_full_weight."""
    tensor: Rules = ()
    """Module name to a tensor-parallel style, such as colwise or rowwise."""
    expert: Rules = ()
    """Experts module name to dispatch or replicate."""
    dims: Rules = ()
    """Parameter name to the dim that FSDP cuts."""
    ignore: tuple[Text, ...] = ()
    """Parameters or modules that no unit manages: they stay whole on every rank."""
    cpu_offload: bool = False
    """Keep shards, gradients and optimizer state in host memory."""
    keep_gathered: bool | Literal["auto"] | None = None
    """Keep each unit's weights until the backward pass. Default: auto under `parallel: auto`, else off."""
    defer_reduction: bool | Literal["auto"] | None = None
    """Also keep them, and whole gradients, between micro-batches. The default is that of `keep_gathered`."""


HUB_PREFIX = "hf://"


class Columns(Frozen):
    """What the data calls each column, where that is not shardplan's name for it."""

    text: Text | None = None
    prompt: Text | None = None
    completion: Text | None = None
    messages: Text | None = None
    input_ids: Text | None = None
    labels: Text | None = None
    label: Text | None = None
    """The class or number that mlp_head learns."""


class Evaluation(Frozen):
    path: Text | None = None
    """Other data, with the same columns."""
    split: Text | None = None
    """A split of that dataset, or else of the one that is trained on."""
    fraction: Annotated[Positive, Field(lt=1)] | None = None
    """The share of the rows that is held out from training."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.fraction is None) == (self.path is None and self.split is None):
            raise ValueError("should have a path or split, or else a fraction")
        return self


class Data(Frozen):
    path: Text
    """A JSONL, JSON, CSV, TSV or Parquet file, a dataset's folder, or hf://datasets/OWNER/NAME."""
    subset: Text | None = None
    """Of a dataset that has several."""
    split: Text | None = None
    """Of a dataset. Default: train."""
    columns: Columns = Columns()
    eval: Evaluation | None = None
    max_length: Annotated[Count, Field(ge=2)] | None = None
    """Longer examples are cut. Default: 2048, or the model's limit if that is lower."""
    resolution: Annotated[Count, Field(multiple_of=8, le=8192)] | None = None
    """For sdlora, the side of each image in pixels. Default: what the UNet was made for."""
    shuffle: bool = True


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


class Schedule(Frozen):
    name: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: Natural = 0
    warmup_ratio: Fraction = 0.0
    """The warm-up as a share of the run's steps."""

    @model_validator(mode="after")
    def _has_one_warmup(self) -> Self:
        if self.warmup_steps and self.warmup_ratio:
            raise ValueError("should have warmup_steps or warmup_ratio, not both")
        return self


class Clip(Frozen):
    max_norm: NonNegative = 1.0
    """0 measures the norm without clipping."""
    norm_type: Annotated[Positive | Literal["inf"], BeforeValidator(_spell_infinity)] = 2.0


class RouterLoss(Frozen):
    coefficient: Positive | None = None
    """Default: the model's own."""
    batch_size: Count | None = None
    """Examples, over all ranks, whose routing is balanced together. Default: the whole step."""


class Train(Frozen):
    batch_size: Annotated[Count, Field(le=2**24)] = 32
    """Examples per optimizer step, over all ranks."""
    steps: Annotated[Count, Field(le=2**32)] | None = None
    epochs: Annotated[Positive, Field(le=2**20)] | None = None
    """Default: one epoch, unless `steps` is given."""
    seed: Natural = 0
    optimizer: Optimizer = AdamW()
    schedule: Schedule = Schedule()
    clip: Clip = Clip()
    activation_checkpointing: bool | Literal["auto"] = "auto"
    micro_batch_tokens: Count | Literal["auto"] = "auto"
    """The most tokens that one rank runs at once. It changes memory and speed, not the result."""
    compile: bool | Literal["auto"] = "auto"
    """Run the blocks through `torch.compile`. auto: where that is dependable, and the run is long enough to gain."""
    router_loss: RouterLoss | None = None
    """Adds a mixture of experts' load-balancing loss."""
    checkpoint_every: Count | None = None
    """A run also saves at its end, and when it is asked to stop."""
    keep_checkpoints: Count = 2
    eval_every: Count | None = None
    """With `data.eval`, a run also evaluates at its end."""
    tensorboard: bool = False
    """Also write the metrics to OUTPUT/tensorboard."""

    @model_validator(mode="after")
    def _has_one_length(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("should have steps or epochs, not both")
        return self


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
    precision: DType = "bf16"
    """bf16 keeps trainable weights, reductions and optimizer state in fp32."""
    adapter: Adapters | None = None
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
