"""The plan: everything that a run will do, decided."""

import re
from typing import Annotated, Literal

from shardplan.schemas.base import Count, Frozen, Natural, Positive, Unhashed, Versioned
from shardplan.schemas.diagnostic import Diagnostics
from shardplan.schemas.gpus import ComputeCapability, GpuFeatures, Maker
from shardplan.schemas.graph import Quantization, StoredNames
from shardplan.schemas.graph.families import ModelOfFamily
from shardplan.schemas.graph.sources import Source
from shardplan.schemas.graph.tokenizer import PlannedTokenizer, TokenizerRequest
from shardplan.schemas.objectives import Objective
from shardplan.schemas.optimizers import ParameterGroup
from shardplan.schemas.plan.adapters import ResolvedAdapter
from shardplan.schemas.plan.device_checks import DeviceChecks
from shardplan.schemas.plan.estimates import Memory, Speed
from shardplan.schemas.plan.forward import Forward
from shardplan.schemas.plan.layout import Layout
from shardplan.schemas.plan.training import PlannedData, Training
from shardplan.schemas.precision import Precision, PrecisionPolicy
from shardplan.schemas.serving import Capacity, Labelled, ServingNeeds
from shardplan.schemas.serving.adapter import ServedAdapter
from shardplan.schemas.serving.shape import ServingShape


class Summary(Frozen):
    base_parameters: Natural
    """Tied weights count once, and adapters do not count."""
    trainable_parameters: Natural


class PlannedModel(ModelOfFamily):
    source: Source
    architecture: str
    init: Literal["pretrained", "random"]
    """For the caller's own module, `random` means the values that it is built with."""
    remote_code: bool
    quantization: Quantization | None
    config: str
    config_file: Annotated[str | None, Unhashed.GUARD] = None
    stored_names: Annotated[StoredNames | None, Unhashed.GUARD] = None

    @property
    def lacks_weights(self) -> bool:
        return self.init == "pretrained" and not self.source.has_weights


class PlannedCluster(Frozen):
    nodes: Count
    devices_per_node: Count
    device: str
    device_type: Literal["cpu", "cuda"]
    memory_bytes: Natural | None
    host_memory_bytes: Natural | None = None
    network_gbps: Positive | None = None
    compute_capability: Annotated[ComputeCapability | None, Unhashed.GUARD] = None
    """None: a CPU, or a GPU of which it is not known. The kernels that follow from it are hashed themselves."""

    @property
    def gpu(self) -> GpuFeatures | None:
        """None for a CPU. A GPU of unknown capability is taken to be its maker's oldest with bf16."""
        if self.device_type == "cpu":
            return None
        is_amd = re.search(r"^mi\d|amd|instinct|radeon", self.device)
        return GpuFeatures.of(self.compute_capability or ("gfx90a" if is_amd else "8.0"))

    @property
    def maker(self) -> Maker | None:
        return self.gpu.maker if self.gpu else None

    @property
    def devices(self) -> int:
        return self.nodes * self.devices_per_node


def _with_cpu_ranks(rank_bytes: int, memory: Memory, cluster: PlannedCluster) -> int:
    """A CPU rank's tensors are in host memory too."""
    ranks = cluster.devices_per_node if cluster.device_type == "cpu" else 0
    return memory.host.peak_bytes + ranks * rank_bytes


def host_bytes_of(memory: Memory, cluster: PlannedCluster) -> int:
    return _with_cpu_ranks(memory.needed_bytes, memory, cluster)


def least_host_bytes_of(memory: Memory, cluster: PlannedCluster) -> int:
    return _with_cpu_ranks(memory.parameter_bytes + memory.gradient_bytes + memory.optimizer_bytes, memory, cluster)


class Decision(Frozen):
    """A choice that the compiler made."""

    subject: str
    choice: str
    reason: str


class Backend(Frozen):
    """How each process uses its device."""

    collectives: Literal["native", "send_recv"] = "native"
    """FSDP's all-gather and reduce-scatter: the process group's own, or point-to-point sends, faster on gloo."""
    keeps_freed_memory: bool = False
    """`run` tells malloc to keep freed host memory for the next step, as far as `memory` has room for it."""
    prefetches_experts: bool = False
    """Around dispatched experts, FSDP all-gathers a block ahead. The dispatch keeps the host from running ahead."""


class PlannedPhase(Frozen):
    mapping: Labelled
    is_auto: Annotated[bool, Unhashed.COMMENTARY]
    """Whether the compiler chose the mapping."""
    capacity: Annotated[Capacity | None, Unhashed.COMMENTARY]


class PlannedServing(ServingNeeds):
    cluster: PlannedCluster
    prefill: PlannedPhase
    decode: PlannedPhase
    shape: ServingShape
    """Lets `check` judge the mappings again without the model."""
    adapter: Annotated[ServedAdapter | None, Unhashed.GUARD] = None
    """What the run exports, if that is not a whole model."""


class ServingPlan(Versioned):
    """The plan of a spec that has no training sections."""

    kind: Literal["serving"] = "serving"
    fingerprint: Annotated[str, Unhashed.COMMENTARY]
    diagnostics: Annotated[Diagnostics, Unhashed.COMMENTARY]
    source: Source
    serving: PlannedServing


class Plan(Versioned):
    kind: Literal["plan"] = "plan"
    fingerprint: Annotated[str, Unhashed.COMMENTARY]
    """A hash of everything that runs: not the estimates, the decisions' reasons or the diagnostics."""
    job_id: str
    """A hash of the settings that determine the result: not the cluster, the layout or the length of the run."""
    summary: Summary
    memory: Annotated[Memory, Unhashed.COMMENTARY]
    speed: Annotated[Speed, Unhashed.COMMENTARY]
    decisions: Annotated[tuple[Decision, ...], Unhashed.COMMENTARY]
    diagnostics: Annotated[Diagnostics, Unhashed.COMMENTARY]
    """Warnings and notes."""
    cluster: PlannedCluster
    backend: Backend
    precision: Precision
    dtypes: PrecisionPolicy
    """What `precision` stands for."""
    fp8_layers: tuple[str, ...] = ()
    """Linear layers that multiply in fp8, by their names in the base model."""
    objective: Objective
    data: PlannedData | None
    output: str | None
    training: Training
    parameter_groups: tuple[ParameterGroup, ...]
    micro_batch_tokens: Count
    forward: Forward
    device_checks: DeviceChecks = DeviceChecks()
    model: PlannedModel
    adapters: tuple[ResolvedAdapter, ...]
    layout: Layout
    tokenizer_request: TokenizerRequest | None = None
    """None: the spec leaves the model's tokenizer as it is."""
    tokenizer: PlannedTokenizer | None = None
    """None: there was no tokenizer to inspect when the plan was compiled. A run then inspects it."""
    serving: PlannedServing | None = None

    @property
    def host_bytes(self) -> int:
        """A node's estimated peak of host memory: CPU ranks with their headroom, offloading, and loading or export."""
        return host_bytes_of(self.memory, self.cluster)

    @property
    def least_host_bytes(self) -> int:
        """The part of `host_bytes` that no example's length changes: all but activations, buffers and headroom."""
        return least_host_bytes_of(self.memory, self.cluster)
