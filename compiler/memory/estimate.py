"""The memory of a job on one mesh, under any settings."""

import math
from collections import Counter
from functools import cache, cached_property, partial
from typing import NamedTuple

from shardplan.compiler.job import Job, MicroBatches, Settings, later_micro_batches, micro_batches_of
from shardplan.compiler.memory.activations import activations_of
from shardplan.compiler.memory.footprint import Footprint
from shardplan.compiler.memory.loading import loading_bytes
from shardplan.compiler.memory.replay import Peak, Segment, replay, reshards, segments_of, with_settings
from shardplan.compiler.memory.section_bytes import section_bytes
from shardplan.compiler.memory.sizes import FP32
from shardplan.schemas.arithmetic import ceil_div
from shardplan.schemas.base import GIB
from shardplan.schemas.merging import weights_to_merge
from shardplan.schemas.names import enclosing
from shardplan.schemas.peft_layout import whole_matrices_for_peft
from shardplan.schemas.plan import PlannedCluster
from shardplan.schemas.plan.estimates import OFFLOAD_PAGE_BYTES, HostMemory, Memory, PeakMoment
from shardplan.schemas.plan.layout import EXPORT_FILE_BYTES, GATHER_PIECE_BYTES
from shardplan.schemas.precision import DTYPE_BYTES

# Headroom: a share of the tensors for allocator fragmentation, and on a GPU the CUDA context and NCCL's buffers.
FRAGMENTATION = 0.10
CONTEXT_BYTES = GIB
NCCL_BYTES = GIB
# The search assumes this of a CPU with no `memory_gib` or `host_memory_gib`. A job that needs more is not refused.
ASSUMED_CPU_BYTES = 8 * GIB
# For each element of a weight that is being merged: in fp32 the weight and the result, and the result in bf16.
_MERGING_BYTES = 2 * FP32 + DTYPE_BYTES["bf16"]


def _fixed_headroom(cluster: PlannedCluster) -> int:
    if cluster.device_type == "cpu":
        return 0
    return CONTEXT_BYTES + NCCL_BYTES if cluster.devices > 1 else CONTEXT_BYTES


def room_for_tensors(cluster: PlannedCluster, other_host_bytes: int = 0) -> int:
    """A device's memory without the headroom. A node's CPU ranks share what `other_host_bytes` leave of the host's."""
    memory_bytes = cluster.memory_bytes or ASSUMED_CPU_BYTES
    if cluster.host_memory_bytes is not None:
        host_room = cluster.host_memory_bytes - other_host_bytes
        if host_room < 0:
            return 0
        if cluster.device_type == "cpu":
            share = host_room // cluster.devices_per_node
            memory_bytes = min(cluster.memory_bytes or share, share)
    return int((memory_bytes - _fixed_headroom(cluster)) / (1 + FRAGMENTATION))


class _ExportedTensor(NamedTuple):
    name: str
    elements: int
    size: int
    is_merged: bool
    is_sent: bool
    """Between ranks, and so through the device."""
    blocks: int
    """How many blocks have such a tensor: the footprint keeps one block of each kind."""


class Estimator:
    def __init__(self, job: Job, footprint: Footprint) -> None:
        self.job = job
        self.footprint = footprint
        self._activations = activations_of(job)
        self.resident = footprint.on_device.parameters + footprint.on_device.optimizer + self._activations.buffer_bytes
        adapters = job.placing.network.adapters
        self._exports_whole_model = not adapters or any(adapter.merge for adapter in adapters)
        self._segments: dict[MicroBatches, list[Segment]] = {}
        self._peaks: dict[Settings, Peak] = {}

    @cached_property
    def knows_selective(self) -> bool:
        """Whether the traces say what selective checkpointing keeps. Older ones and guesses do not."""
        return all(block.costly is not None for block in self._activations.traces[0].blocks)

    def _batches(self, settings: Settings) -> MicroBatches:
        return micro_batches_of(self.job, self.footprint.mesh, settings.micro_batch_tokens)

    def _segments_for(self, batches: MicroBatches) -> list[Segment]:
        if batches not in self._segments:
            sizes_of = cache(partial(section_bytes, self.job, self.footprint, self._activations, batches=batches))
            self._segments[batches] = segments_of(self.footprint, sizes_of)
        return self._segments[batches]

    def segments(self, settings: Settings) -> list[Segment]:
        return with_settings(self._segments_for(self._batches(settings)), settings)

    def offloaded(self, settings: Settings) -> list[Segment]:
        return [each for each in self.segments(settings) if each.is_offloaded] if settings.offloads_activations else []

    def _page_bytes(self, settings: Settings) -> int:
        """The host memory of one rank's offloaded activations."""
        pages = sum(each.length * ceil_div(each.saved, OFFLOAD_PAGE_BYTES) for each in self.offloaded(settings))
        return pages * OFFLOAD_PAGE_BYTES

    @property
    def _in_optimizer_step(self) -> Peak:
        gradients, scratch = self.footprint.on_device.gradients, self.footprint.optimizer_step.scratch_bytes
        return Peak(gradients + scratch, "the optimizer's step", gradients, buffers=scratch, activations=0)

    def _peak(self, settings: Settings) -> Peak:
        if settings not in self._peaks:
            batches = self._batches(settings)
            # If some data could need gradient accumulation, the estimate allows for it.
            micro_batches = max(batches.count, 2 if batches.may_accumulate else 1)
            first, later = map(self._segments_for, (batches, later_micro_batches(self.job, batches)))
            peak = replay(self.footprint, first, later, settings, micro_batches)
            pages = 0 if self.job.cluster.gpu else self._page_bytes(settings)  # a CPU rank is its own host
            peak = max(peak, self._in_optimizer_step, key=lambda each: each.total)
            self._peaks[settings] = peak._replace(total=peak.total + pages, activations=peak.activations + pages)
        return self._peaks[settings]

    @cached_property
    def _exported(self) -> list[_ExportedTensor]:
        exported = []
        adapters, counts = self.job.placing.network.adapters, self.footprint.parameter_counts
        for_peft = whole_matrices_for_peft(adapters)
        merges = bool(adapters) and self._exports_whole_model
        merged = weights_to_merge(adapters, (local.parameter for local, _ in counts)) if merges else set()
        has_other_ranks = self.job.cluster.devices > 1
        for local, count in counts:
            parameter = local.parameter
            if self._exports_whole_model or parameter.trainable or parameter.origin.base_name in for_peft:
                elements = math.prod(parameter.unpacked or parameter.shape)
                dtype = parameter.compute_dtype if self._exports_whole_model else parameter.dtype
                size = elements * DTYPE_BYTES[self.job.dtypes.compute if parameter.unpacked else dtype]
                is_merged = parameter.name in merged
                is_sent = bool(parameter.splits) or (has_other_ranks and merges)
                exported.append(_ExportedTensor(parameter.name, elements, size, is_merged, is_sent, blocks=count))
        return exported

    def _merging_bytes(self, largest_layer: int) -> int:
        """On a node. Each rank keeps the adapters, and merges one weight at a time out of a file's worth of layers."""
        merged = [tensor for tensor in self._exported if tensor.is_merged]
        if not merged:
            return 0
        ranks, counts = self.job.cluster.devices_per_node, self.footprint.parameter_counts
        added = sum(local.parameter.elements * count for local, count in counts if not local.parameter.origin.base_name)
        largest_first = sorted((tensor.elements for tensor in merged for _ in range(tensor.blocks)), reverse=True)
        in_a_file = (EXPORT_FILE_BYTES + largest_layer) // DTYPE_BYTES[self.job.dtypes.compute]
        return ranks * added * FP32 + min(sum(largest_first[:ranks]), in_a_file) * _MERGING_BYTES

    @cached_property
    def export_peak(self) -> int:
        largest_gather = max((tensor.size for tensor in self._exported if tensor.is_sent), default=0)
        if self._exports_whole_model:
            largest_gather = min(largest_gather, GATHER_PIECE_BYTES)
        # A gather's output is copied once more, to remove its padding or restore its order.
        return self.resident + 2 * largest_gather

    def lower_bound(self, settings: Settings) -> int:
        """A quick bound on `tensor_bytes` under any checkpointing: the state, and the weights that stay gathered."""
        units = self.footprint.unit_counts
        gathered = sum(unit.weights * count for unit, count in units if not reshards(unit, settings))
        return max(self.resident + gathered, self.export_peak)

    def tensor_bytes(self, settings: Settings) -> int:
        return max(self.resident + self._peak(settings).total, self.export_peak)

    @cached_property
    def room(self) -> int:
        """The most `tensor_bytes` that fit. It is 0 if the host cannot hold what this mesh puts there."""
        cluster = self.job.cluster
        return room_for_tensors(cluster, 0 if cluster.host_memory_bytes is None else self._host.peak_bytes)

    def host(self, settings: Settings) -> HostMemory:
        cluster = self.job.cluster
        activations = cluster.devices_per_node * self._page_bytes(settings) if cluster.gpu else 0
        return HostMemory(**self._host.fields_except("activation_bytes"), activation_bytes=activations)

    def fits_host(self, settings: Settings) -> bool:
        """Whether the host also has room for the offloaded activations."""
        limit = self.job.cluster.host_memory_bytes
        return limit is None or not settings.offloads_activations or self.host(settings).peak_bytes <= limit

    @cached_property
    def _host(self) -> HostMemory:
        ranks = self.job.cluster.devices_per_node
        offloaded = self.footprint.offloaded
        blocks = set(self.job.placing.graph.blocks)
        layers: Counter[str | None] = Counter()
        for tensor in self._exported:
            layers[enclosing(tensor.name, blocks)] += tensor.size
        total = sum(tensor.size * tensor.blocks for tensor in self._exported)
        largest_layer = max(layers.values(), default=0)
        # The node keeps one file's worth of layers, and two more copies of one.
        export = min(total, EXPORT_FILE_BYTES) + 2 * largest_layer + self._merging_bytes(largest_layer)
        load = max(loading_bytes(local, self.job, self.footprint.mesh) for local, _ in self.footprint.parameter_counts)
        return HostMemory(
            offload_bytes=ranks * (offloaded.parameters + offloaded.gradients + offloaded.optimizer),
            load_bytes=ranks * load,
            export_bytes=export if self._exports_whole_model else total,
        )

    def memory(self, settings: Settings) -> Memory:
        state = self.footprint.on_device
        peak = self._peak(settings)
        tensors = max(self.resident + peak.total, self.export_peak)
        return Memory(
            parameter_bytes=state.parameters,
            gradient_bytes=state.gradients,
            optimizer_bytes=state.optimizer,
            peak_bytes=self.resident + peak.total,
            at_peak=PeakMoment(
                when=peak.when,
                gradient_bytes=peak.gradients,
                buffer_bytes=peak.buffers + self._activations.buffer_bytes,
                activation_bytes=peak.activations,
            ),
            export_peak_bytes=self.export_peak,
            headroom_bytes=_fixed_headroom(self.job.cluster) + int(tensors * FRAGMENTATION),
            traced=self.job.placing.graph.activations is not None,
            host=self.host(settings),
        )
