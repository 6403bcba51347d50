"""The plan: everything that a run will do, decided."""

from typing import Annotated, Literal

from pydantic import Field

from shardplan.schemas.base import Count, DType, Frozen, Natural, Positive
from shardplan.schemas.diagnostic import Diagnostics
from shardplan.schemas.estimates import Memory, Speed
from shardplan.schemas.graph import Batching, LogitTransform, Quantization, Source
from shardplan.schemas.layout import Layout
from shardplan.schemas.resolved_adapters import ResolvedAdapter
from shardplan.schemas.serving import Capacity, Labelled, ServingNeeds
from shardplan.schemas.serving_shape import ServingShape
from shardplan.schemas.spec import Clip, Columns, Evaluation, Optimizer, Schedule

PLAN_FORMAT_VERSION = 1


class Summary(Frozen):
    base_parameters: Natural
    """Tied weights once, adapters left out."""
    trainable_parameters: Natural


class PlannedModel(Frozen):
    source: Source
    architecture: str
    init: Literal["pretrained", "random"]
    remote_code: bool
    own_module: bool
    """The caller builds it. `init: random` then means the values that it is built with."""
    vocab_size: Count
    quantization: Quantization | None
    config: str


class PlannedCluster(Frozen):
    nodes: Count
    devices_per_node: Count
    device: str
    device_type: Literal["cpu", "cuda"]
    memory_bytes: Natural | None
    host_memory_bytes: Natural | None = None
    network_gbps: Positive | None = None


class PlannedData(Frozen):
    path: str
    subset: str | None
    split: str | None
    columns: Columns
    eval: Evaluation | None
    shuffle: bool


class Steps(Frozen):
    steps: Count


class Epochs(Frozen):
    epochs: Positive


class PlannedRouterLoss(Frozen):
    coefficient: float
    top_k: Count
    batch_size: Count


class Training(Frozen):
    """The maths of a run, and when it saves and reports. None of it depends on the layout."""

    max_length: Count
    batch_size: Count
    length: Steps | Epochs
    seed: Natural
    optimizer: Optimizer
    schedule: Schedule
    clip: Clip
    router_loss: PlannedRouterLoss | None
    checkpoint_every: Count | None
    keep_checkpoints: Count
    eval_every: Count | None
    tensorboard: bool


# What may change between one start of a job and the next.
RESUMABLE_SETTINGS = {"length", "checkpoint_every", "keep_checkpoints", "eval_every", "tensorboard"}


class ChunkedLoss(Frozen):
    """Logits only at labelled positions, a chunk at a time, inside the head's one call."""

    kind: Literal["chunked"] = "chunked"
    head: str
    transform: LogitTransform
    chunk_tokens: Count


class ModelLoss(Frozen):
    """Cross-entropy on the logits that the model returns."""

    kind: Literal["model_logits"] = "model_logits"


class ScoreLoss(Frozen):
    """On the scores at each example's last token: cross-entropy over classes, or the squared error of one number."""

    kind: Literal["scores"] = "scores"
    outputs: Count


class DenoisingLoss(Frozen):
    """The mean squared error of a UNet's prediction for a noised image."""

    kind: Literal["denoising"] = "denoising"
    latent_side: Count
    """What the UNet was made for."""
    resolution: Count | None
    """The side of each image in pixels. None: that which gives `latent_side`."""


Loss = ChunkedLoss | ModelLoss | ScoreLoss | DenoisingLoss
AttentionKernel = Literal["varlen", "strips", "sdpa", "eager"]


class Forward(Frozen):
    """How a micro-batch is computed. Every choice here gives the same result."""

    batching: Batching
    attention: AttentionKernel
    loss: Annotated[Loss, Field(discriminator="kind")]
    expert_rows: Count = 1
    """Each expert's rows are padded to a multiple of this, since a CPU builds a bf16 kernel for every new shape."""
    virtual_tokens: Natural = 0
    """Positions that the model puts before each example."""


class Decision(Frozen):
    """A choice that the compiler made."""

    subject: str
    choice: str
    reason: str


class PlannedPhase(Frozen):
    mapping: Labelled
    is_auto: bool
    """Whether the compiler chose it."""
    capacity: Capacity | None


class PlannedServing(ServingNeeds):
    cluster: PlannedCluster
    prefill: PlannedPhase
    decode: PlannedPhase
    shape: ServingShape
    """Lets `check` judge the mappings again without the model."""


class ServingPlan(Frozen):
    """The plan of a spec that has no training sections."""

    kind: Literal["serving"] = "serving"
    format_version: Literal[1] = 1
    fingerprint: str
    diagnostics: Diagnostics
    source: Source
    serving: PlannedServing


class Plan(Frozen):
    kind: Literal["plan"] = "plan"
    format_version: Literal[1] = 1
    fingerprint: str
    """A hash of every other field."""
    job_id: str
    """A hash of what fixes the maths: not the cluster, the layout or the length of the run."""
    summary: Summary
    memory: Memory
    speed: Speed
    decisions: tuple[Decision, ...]
    diagnostics: Diagnostics
    """Warnings and notes."""
    cluster: PlannedCluster
    precision: DType
    data: PlannedData | None
    output: str | None
    training: Training
    micro_batch_tokens: Count
    forward: Forward
    model: PlannedModel
    adapters: tuple[ResolvedAdapter, ...]
    layout: Layout
    serving: PlannedServing | None = None
