"""The memory of a job on one mesh, under any settings."""

from collections.abc import Iterable
from functools import cached_property, partial

from shardplan.compiler.job import Job, MicroBatches, Settings, later_micro_batches, micro_batches_of
from shardplan.compiler.memory.activations import activations_of
from shardplan.compiler.memory.export import ExportBytes
from shardplan.compiler.memory.footprint import Footprint
from shardplan.compiler.memory.loading import loading_bytes
from shardplan.compiler.memory.replay import Peak, Replayed, Segment, replay, reshards, segments_of, with_settings
from shardplan.compiler.memory.section_bytes import SectionBytes, section_bytes
from shardplan.compiler.memory.sections import Section
from shardplan.schemas.arithmetic import ceil_div
from shardplan.schemas.base import GIB
from shardplan.schemas.graph.activations import Activations
from shardplan.schemas.plan import PlannedCluster
from shardplan.schemas.plan.estimates import OFFLOAD_PAGE_BYTES, HostMemory, Memory, PeakMoment

# Headroom: a share of the tensors for allocator fragmentation, and on a GPU the CUDA context and NCCL's buffers.
FRAGMENTATION = 0.10
CONTEXT_BYTES = GIB
NCCL_BYTES = GIB
# The search assumes this of a CPU with no `memory_gib` or `host_memory_gib`. A job that needs more is not refused.
ASSUMED_CPU_BYTES = 8 * GIB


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


class Estimator:
    def __init__(self, job: Job, footprint: Footprint, whole: "Estimator | None" = None) -> None:
        """If the footprint has only some of a pipeline's stages, `whole` is that of all of them."""
        self.job = job
        self.footprint = footprint
        self._whole = whole
        self.activations: Activations = whole.activations if whole else activations_of(job)
        self.export: ExportBytes = whole.export if whole else ExportBytes(job, footprint)
        self.resident = footprint.on_device.parameters + footprint.on_device.optimizer + self.activations.buffer_bytes
        self._sizes: dict[tuple[Section, MicroBatches], SectionBytes] = {}
        self._segments: dict[MicroBatches, list[Segment]] = {}
        self._peaks: dict[Settings, Peak] = {}

    @cached_property
    def knows_selective(self) -> bool:
        """Whether the traces say what selective checkpointing keeps. Older ones and guesses do not."""
        return all(block.costly is not None for block in self.activations.traces[0].blocks)

    def batches(self, settings: Settings) -> MicroBatches:
        return micro_batches_of(self.job, self.footprint.mesh, settings.micro_batch_tokens)

    def sizes(self, section: Section, batches: MicroBatches) -> SectionBytes:
        if self._whole:
            return self._whole.sizes(section, batches)
        if (section, batches) not in self._sizes:
            self._sizes[section, batches] = section_bytes(self.job, self.footprint, self.activations, section, batches)
        return self._sizes[section, batches]

    def whole_state(self, settings: Settings) -> int:
        """The hidden states that a pipeline's stages pass on."""
        return self.sizes(self.footprint.sections[0], self.batches(settings)).whole_state

    def _segments_for(self, batches: MicroBatches) -> list[Segment]:
        if batches not in self._segments:
            self._segments[batches] = segments_of(self.footprint, partial(self.sizes, batches=batches))
        return self._segments[batches]

    def segments(self, settings: Settings) -> list[Segment]:
        return with_settings(self._segments_for(self.batches(settings)), settings)

    def offloaded(self, settings: Settings) -> list[Segment]:
        return [each for each in self.segments(settings) if each.is_offloaded] if settings.offloads_activations else []

    def page_bytes(self, settings: Settings) -> int:
        """The host memory of one rank's offloaded activations."""
        pages = sum(each.length * ceil_div(each.saved, OFFLOAD_PAGE_BYTES) for each in self.offloaded(settings))
        return pages * OFFLOAD_PAGE_BYTES

    @property
    def _in_optimizer_step(self) -> Peak:
        gradients, scratch = self.footprint.on_device.gradients, self.footprint.optimizer_step.scratch_bytes
        return Peak(gradients + scratch, "the optimizer's step", gradients, buffers=scratch, activations=0)

    def replayed(self, settings: Settings) -> list[Replayed]:
        batches = self.batches(settings)
        # If some data could need gradient accumulation, the estimate allows for it.
        micro_batches = max(batches.count, 2 if batches.may_accumulate else 1)
        first, later = map(self._segments_for, (batches, later_micro_batches(self.job, batches)))
        return list(replay(self.footprint, first, later, settings, micro_batches))

    def _peaks_of_passes(self, settings: Settings) -> Iterable[Peak]:
        return (each.peak for each in self.replayed(settings))

    def _peak(self, settings: Settings) -> Peak:
        if settings not in self._peaks:
            pages = 0 if self.job.cluster.gpu else self.page_bytes(settings)  # a CPU rank is its own host
            peak = max(*self._peaks_of_passes(settings), self._in_optimizer_step, key=lambda each: each.total)
            self._peaks[settings] = peak._replace(total=peak.total + pages, activations=peak.activations + pages)
        return self._peaks[settings]

    @property
    def export_peak(self) -> int:
        return self.resident + self.export.device_bytes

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
        activations = cluster.devices_per_node * self.page_bytes(settings) if cluster.gpu else 0
        return HostMemory(**self._host.fields_except("activation_bytes"), activation_bytes=activations)

    def fits_host(self, settings: Settings) -> bool:
        """Whether the host also has room for the offloaded activations."""
        limit = self.job.cluster.host_memory_bytes
        return limit is None or not settings.offloads_activations or self.host(settings).peak_bytes <= limit

    @cached_property
    def load_bytes(self) -> int:
        return max(loading_bytes(local, self.job, self.footprint.mesh) for local, _ in self.footprint.parameter_counts)

    @cached_property
    def _host(self) -> HostMemory:
        ranks, offloaded = self.job.cluster.devices_per_node, self.footprint.offloaded
        return HostMemory(
            offload_bytes=ranks * (offloaded.parameters + offloaded.gradients + offloaded.optimizer),
            load_bytes=ranks * (self._whole or self).load_bytes,
            export_bytes=self.export.host_bytes,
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
                buffer_bytes=peak.buffers + self.activations.buffer_bytes,
                activation_bytes=peak.activations,
            ),
            export_peak_bytes=self.export_peak,
            headroom_bytes=_fixed_headroom(self.job.cluster) + int(tensors * FRAGMENTATION),
            traced=self.job.placing.graph.activations is not None,
            host=self.host(settings),
        )
