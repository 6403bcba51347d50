"""The memory of a job on one mesh, under any settings."""

import math
from collections import Counter
from functools import cache, cached_property

from shardplan.compiler.job import Job, MicroBatches, Settings, micro_batches_of
from shardplan.compiler.memory.activations import activations_of, stage_bytes
from shardplan.compiler.memory.footprint import Footprint
from shardplan.compiler.memory.replay import Peak, Run, replay, runs_of
from shardplan.compiler.memory.sizes import FP32
from shardplan.schemas.base import GIB
from shardplan.schemas.names import enclosing
from shardplan.schemas.plan import PlannedCluster
from shardplan.schemas.plan.estimates import HostMemory, Memory, PeakMoment
from shardplan.schemas.plan.layout import EXPORT_FILE_BYTES, GATHER_PIECE_BYTES
from shardplan.schemas.precision import DTYPE_BYTES

# A share of the tensors for the allocator's fragments; and on a GPU, the CUDA context and NCCL's buffers.
FRAGMENTATION = 0.10
CONTEXT_BYTES, NCCL_BYTES = GIB, GIB
# Only for choices: on a CPU with no `memory_gib`, nothing is refused.
ASSUMED_CPU_BYTES = 8 * GIB


def _fixed_headroom(cluster: PlannedCluster) -> int:
    talks = cluster.nodes * cluster.devices_per_node > 1
    return 0 if cluster.device_type == "cpu" else CONTEXT_BYTES + NCCL_BYTES * talks


def room_for_tensors(cluster: PlannedCluster) -> int:
    return int(((cluster.memory_bytes or ASSUMED_CPU_BYTES) - _fixed_headroom(cluster)) / (1 + FRAGMENTATION))


class Estimator:
    def __init__(self, job: Job, footprint: Footprint) -> None:
        self.job, self.footprint = job, footprint
        self._activations = activations_of(job)
        self.resident = footprint.on_device.parameters + footprint.on_device.optimizer + self._activations.buffer_bytes
        adapters = job.placing.network.adapters
        self._exports_whole_model = not adapters or any(adapter.merge for adapter in adapters)
        self._runs: dict[MicroBatches, list[Run]] = {}

    def _peak(self, settings: Settings) -> Peak:
        job, footprint = self.job, self.footprint
        batches = micro_batches_of(job, footprint.mesh, settings.micro_batch_tokens)
        if batches not in self._runs:
            sizes_of = cache(lambda stage: stage_bytes(job, footprint, self._activations, stage, batches))
            self._runs[batches] = runs_of(footprint, sizes_of)
        return replay(footprint, self._runs[batches], settings, max(batches.count, 1 + batches.may_accumulate))

    @cached_property
    def _exported(self) -> list[tuple[str, int, bool]]:
        """The name and bytes of what is saved, and whether it must be gathered."""
        is_whole_model = self._exports_whole_model
        return [
            (
                each.name,
                each.elements * DTYPE_BYTES[each.compute_dtype if is_whole_model else "fp32"],
                bool(each.splits),
            )
            for each in (held.parameter for held, _ in self.footprint.held)
            if is_whole_model or each.trainable
        ]

    @cached_property
    def export_peak(self) -> int:
        """A gather's output is copied once more, to undo its padding or its order."""
        largest = max((size for _, size, is_cut in self._exported if is_cut), default=0)
        return self.resident + 2 * (min(largest, GATHER_PIECE_BYTES) if self._exports_whole_model else largest)

    def tensor_bytes(self, settings: Settings) -> int:
        return max(self.resident + self._peak(settings).total, self.export_peak)

    def _host(self) -> HostMemory:
        job, footprint, ranks = self.job, self.footprint, self.job.cluster.devices_per_node
        blocks, offloaded = set(job.placing.graph.blocks), footprint.offloaded
        layers: Counter[str | None] = Counter()
        for name, size, _ in self._exported:
            layers[enclosing(name, blocks)] += size
        # The first rank holds a file's worth of layers, and the next layer twice.
        export = min(layers.total(), EXPORT_FILE_BYTES) + 2 * max(layers.values(), default=0)
        # Each rank reads or draws its part of one parameter, and converts it. To quantise one, it reads all of it.
        largest = max((math.prod(each.parameter.unpacked or (each.stored,)) for each, _ in footprint.held), default=0)
        return HostMemory(
            offload_bytes=ranks * (offloaded.parameters + offloaded.gradients + offloaded.optimizer),
            load_bytes=ranks * largest * 2 * FP32,
            export_bytes=export if self._exports_whole_model else layers.total(),
        )

    def memory(self, settings: Settings) -> Memory:
        state, peak = self.footprint.on_device, self._peak(settings)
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
            host=self._host(),
        )
