"""The plan: everything that a run will do, decided."""

from typing import Literal

from shardplan.schemas.base import Count, Frozen, Natural, Positive
from shardplan.schemas.diagnostic import Diagnostics
from shardplan.schemas.graph import Quantization
from shardplan.schemas.graph.sources import Source
from shardplan.schemas.plan.adapters import ResolvedAdapter
from shardplan.schemas.plan.estimates import Memory, Speed
from shardplan.schemas.plan.forward import Forward
from shardplan.schemas.plan.layout import Layout
from shardplan.schemas.plan.training import PlannedData, Training
from shardplan.schemas.precision import DType
from shardplan.schemas.serving import Capacity, Labelled, ServingNeeds
from shardplan.schemas.serving.shape import ServingShape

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
