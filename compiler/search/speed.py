"""A model of one step's time: arithmetic, passes over memory, and collectives inside and between nodes."""

from collections.abc import Iterator
from functools import cached_property
from typing import Literal, NamedTuple

from shardplan.compiler.devices import GPUS, hardware_of
from shardplan.compiler.job import MicroBatches, Settings, micro_batches_of
from shardplan.compiler.memory.estimate import Estimator
from shardplan.compiler.memory.replay import defers_reduction, reshards
from shardplan.compiler.memory.sections import Section
from shardplan.compiler.memory.sizes import UnitBytes
from shardplan.compiler.passes.compile_obstacles import compile_obstacle
from shardplan.compiler.search.attention_cost import Mixing, keys_per_query, mixing_of
from shardplan.compiler.search.model_flops import model_flops
from shardplan.schemas.mesh import BLOCK_AXES, LAYER_AXES, Axis
from shardplan.schemas.plan.estimates import Speed, Traffic
from shardplan.schemas.precision import DTYPE_BYTES

Collective = Literal["all_gather", "reduce_scatter", "all_reduce", "all_to_all"]
# The share of a block's passes over memory that is in norms and residuals. Tensor parallelism splits the others.
_BETWEEN_SUBLAYERS = 0.5
# A fused optimizer reads the weight, the gradient and two moments, and writes three; clipping adds three more.
_OPTIMIZER_PASSES = 10
# Along an axis that communicates in every block, ranks wait for the slowest. This share of compute time is lost.
_STRAGGLER_LOSS = 0.03
# The backward pass of attention, in forward passes.
_ATTENTION_BACKWARD = 2.5
# The share of a matmul's time that fp8 saves. Its peak rate is twice that of bf16, and the casts take some back.
_FP8_SAVING = 1 / 3
# The kernels that are one operator, whose result selective checkpointing can keep.
_KEPT_ATTENTION = ("varlen", "sdpa", "efficient")
# The host's time to look at each operator of a block that is checkpointed selectively, in one micro-batch.
_SELECTION_SECONDS = 3e-3


class _Calls(NamedTuple):
    """Calls of one collective over one axis, in one step."""

    axis: Axis
    collective: Collective
    number: float
    size: float
    """The unsharded bytes of all the calls together."""


class _Transfer(NamedTuple):
    sent_bytes: float
    """By each rank."""
    seconds: float


def _gathers_and_reductions(unit: UnitBytes, settings: Settings, batches: MicroBatches) -> tuple[int, int]:
    """How often a step all-gathers the unit's weights, and how often it reduces the unit's gradients."""
    if defers_reduction(unit, settings):
        return 1, 1
    gathers = 2 * batches.count if reshards(unit, settings) else batches.count
    reductions = batches.count if unit.reduced else 0
    return gathers, reductions


def _elementwise_share(section: Section, tensor: int) -> float:
    """What tensor parallelism leaves to one rank of a block's passes over memory."""
    is_split = section.work.forward_all_reduces or section.work.sequence_scatters
    return _BETWEEN_SUBLAYERS / section.sequence_shards + (1 - _BETWEEN_SUBLAYERS) / (tensor if is_split else 1)


class SpeedModel:
    def __init__(self, estimator: Estimator, hidden_size: int) -> None:
        job, footprint = estimator.job, estimator.footprint
        self._offloaded = estimator.offloaded
        self._job = job
        self._footprint = footprint
        self._mesh = footprint.mesh
        self._hardware = hardware_of(job.cluster)
        self._hidden_bytes = hidden_size * DTYPE_BYTES[job.dtypes.compute]
        self._blocks = max(footprint.blocks, 1)

    @cached_property
    def _is_compiled(self) -> bool:
        """Under `auto`, a GPU compiles in any run that is long enough for its speed to matter."""
        job, asked = self._job, self._job.spec.train.compile
        if asked == "auto":
            return job.cluster.gpu is not None and compile_obstacle(job) is None
        return asked

    @cached_property
    def _mixing(self) -> list[tuple[Section, int, Mixing]]:
        """Each kind of section that mixes positions, and how many there are."""
        job, context, counts = self._job, self._mesh.context, self._footprint.section_counts
        found = ((section, count, mixing_of(job, section, context)) for section, count in counts)
        return [(section, count, mixing) for section, count, mixing in found if any(mixing)]

    @cached_property
    def _elementwise_blocks(self) -> list[tuple[Section, float]]:
        """Each kind of block, and how many whole blocks' passes over memory a rank makes for those."""
        return [
            (section, count * _elementwise_share(section, self._mesh.tensor) / self._mesh.context)
            for section, count in self._footprint.section_counts
            if section.is_block
        ]

    def _passes(self, section: Section, settings: Settings, is_kept: bool = False) -> tuple[float, int]:
        """How often an operator of the section runs forward, averaged over the blocks, and backward.

        `is_kept`: selective checkpointing keeps its result.
        """
        if not section.has_backward:
            return 1.0, 0
        recomputed = settings.checkpointed_blocks + (0 if is_kept else settings.selective_blocks)
        return 1 + (recomputed / self._blocks if section.is_block else 0.0), 1

    def elementwise_seconds(self, settings: Settings) -> float:
        """A rank's time outside matmuls and attention, for one token of a row, if the blocks are not compiled."""
        passes = 0.0
        for section, count in self._elementwise_blocks:
            forwards, backwards = self._passes(section, settings)
            passes += count * (forwards + 2 * backwards)
        return passes * self._hardware.elementwise_passes * self._hidden_bytes / self._hardware.memory_bandwidth

    def _attention_flops(self, settings: Settings, batches: MicroBatches) -> float:
        """Under context parallelism too, a rank attends over all of a row's tokens."""
        per_token = 0.0
        is_kept = self._job.forward.attention in _KEPT_ATTENTION
        for section, count, mixing in self._mixing:
            forwards, backwards = self._passes(section, settings, is_kept)
            # Two matmuls, for the scores and the values.
            forward = 4 * mixing.attention_width * keys_per_query(self._job, section, batches.length)
            per_token += count * forward * (forwards + _ATTENTION_BACKWARD * backwards)
        return per_token * batches.step_tokens

    def _matmul_flops(self, settings: Settings, batches: MicroBatches) -> float:
        per_token = 0.0
        per_overhead_token = 0.0
        fp8_saving = _FP8_SAVING if self._job.cluster.gpu and self._is_compiled else 0.0
        for section, count in self._footprint.section_counts:
            work = section.work
            forwards, backwards = self._passes(section, settings, is_kept=True)
            multiplies = work.multiplies - fp8_saving * work.fp8_multiplies
            per_token += count * 2 * (multiplies * (forwards + backwards) + work.trained_multiplies)
            trained_share = work.trained_multiplies / max(work.multiplies, 1)
            per_overhead_token += count * 2 * work.matrix_elements * (forwards + backwards + trained_share)
        # Reading a matrix, each expert's included, costs as much as multiplying it by a few more tokens.
        overhead = per_overhead_token * batches.count * self._hardware.overhead_tokens * self._mesh.tensor
        return per_token * batches.step_tokens / self._mesh.context + overhead

    def _copied_bytes(self, settings: Settings, batches: MicroBatches) -> float:
        """Memory traffic of FSDP's buffers, of gradient accumulation and of the optimizer."""
        copied = 0.0
        for unit, count in self._footprint.unit_counts:
            gathers, reductions = _gathers_and_reductions(unit, settings, batches)
            buffer_copies = 2 * unit.weights * gathers + (2 + 4 / unit.shards) * unit.reduced * reductions
            accumulation = 3 * unit.reduced * (batches.count - reductions)
            copied += count * (buffer_copies + accumulation)
        footprint = self._footprint
        return copied + _OPTIMIZER_PASSES * footprint.on_device.gradients + footprint.optimizer_step.copied_bytes

    @property
    def _peak_flops(self) -> float:
        """In fp8 too that of bf16, in which attention, the head and the weights' gradients stay."""
        return self._hardware.bf16_flops if self._job.dtypes.compute == "bf16" else self._hardware.fp32_flops

    def _compute_seconds(self, settings: Settings, batches: MicroBatches) -> float:
        hardware = self._hardware
        matmul_rate = self._peak_flops * hardware.efficiency
        arithmetic = self._matmul_flops(settings, batches) / matmul_rate
        arithmetic += self._attention_flops(settings, batches) / min(matmul_rate, hardware.attention_ceiling)
        # Muon's iterations are in bf16 on a GPU, at any precision.
        muon_flops = hardware.bf16_flops if self._job.cluster.gpu else hardware.fp32_flops
        arithmetic += self._footprint.optimizer_step.flops / (muon_flops * hardware.efficiency)
        copies = self._copied_bytes(settings, batches) / hardware.memory_bandwidth
        elementwise = self.elementwise_seconds(settings) * batches.step_tokens
        if self._is_compiled:
            elementwise *= 1 - hardware.fused_away
        return arithmetic + copies + elementwise

    def _fsdp_calls(self, settings: Settings, batches: MicroBatches) -> Iterator[_Calls]:
        for unit, count in self._footprint.unit_counts:
            gathers, reductions = _gathers_and_reductions(unit, settings, batches)
            if unit.shards > 1:
                yield _Calls(unit.axis, "all_gather", count * gathers, count * gathers * unit.weights)
                yield _Calls(unit.axis, "reduce_scatter", count * reductions, count * reductions * unit.reduced)
            if unit.reduced:
                yield _Calls(Axis.REPLICATE, "all_reduce", count, count * unit.reduced / unit.shards)

    def _layer_calls(self, settings: Settings, batches: MicroBatches) -> Iterator[_Calls]:
        """Of tensor and expert parallelism."""
        step_bytes = batches.step_tokens * self._hidden_bytes / self._mesh.context
        for section, count in self._footprint.section_counts:
            work = section.work
            forwards, backwards = self._passes(section, settings)
            passes = count * (forwards + backwards)
            reducing, _ = self._passes(section, settings, is_kept=True)
            all_reduces = count * (reducing * work.forward_all_reduces + backwards * work.backward_all_reduces)
            calls = batches.count * (all_reduces + passes * work.adapter_all_reduces)
            yield _Calls(Axis.TENSOR, "all_reduce", calls, all_reduces * step_bytes)
            hidden_states = passes * step_bytes
            gathers, scatters = work.sequence_gathers, work.sequence_scatters
            yield _Calls(Axis.TENSOR, "all_gather", gathers * passes * batches.count, gathers * hidden_states)
            scatters_made = count * (reducing + backwards) * scatters
            yield _Calls(Axis.TENSOR, "reduce_scatter", scatters_made * batches.count, scatters_made * step_bytes)
            if work.dispatched:
                there_and_back = 2 * hidden_states * work.dispatched / self._mesh.tensor
                yield _Calls(Axis.EXPERT, "all_to_all", 3 * passes * batches.count, there_and_back)
                yield _Calls(Axis.TENSOR, "all_gather", passes * batches.count, hidden_states)

    def _context_calls(self, settings: Settings, batches: MicroBatches) -> Iterator[_Calls]:
        element_bytes = DTYPE_BYTES[self._job.dtypes.compute]
        for section, count, mixing in self._mixing:
            passes = count * sum(self._passes(section, settings))
            size = passes * batches.step_tokens * mixing.exchanged_width * element_bytes
            yield _Calls(Axis.CONTEXT, "all_to_all", mixing.exchanges * passes * batches.count, size)

    def _calls(self, settings: Settings, batches: MicroBatches) -> Iterator[_Calls]:
        yield from self._fsdp_calls(settings, batches)
        if self._mesh.tensor > 1 or self._mesh.expert > 1:
            yield from self._layer_calls(settings, batches)
        if self._mesh.context > 1:
            yield from self._context_calls(settings, batches)
        for axis, calls, size in self._footprint.optimizer_step.exchanges:
            yield _Calls(axis, "all_to_all", calls, size)

    def _ranks_in_node(self, axis: Axis) -> int:
        """How many ranks of a process group along the axis share a node."""
        mesh, cluster = self._mesh, self._job.cluster
        if cluster.nodes == 1 or cluster.devices_per_node % mesh.span(axis) == 0:
            return mesh.size(axis)
        return max(min(cluster.devices_per_node // mesh.stride(axis), mesh.size(axis) - 1), 1)

    def _transfer(self, calls: _Calls) -> _Transfer:
        hardware = self._hardware
        ranks = self._mesh.size(calls.axis)
        in_node = self._ranks_in_node(calls.axis)
        rounds = 2 if calls.collective == "all_reduce" else 1
        sent = rounds * calls.size * (ranks - 1) / ranks
        if calls.collective == "all_to_all":
            between_nodes = calls.size * (ranks - in_node) / ranks
            hops = 1 + ranks // in_node
        else:  # a ring leaves each node once for every `in_node` ranks
            between_nodes = sent / in_node if in_node < ranks else 0.0
            hops = rounds * (ranks - 1)
        seconds = max(sent / hardware.link_bandwidth, between_nodes / hardware.network_bandwidth)
        return _Transfer(sent, seconds + calls.number * hops * hardware.hop_seconds)

    def _traffic(self, settings: Settings, batches: MicroBatches) -> list[_Calls]:
        """The step's calls, added up by axis and collective."""
        totals: dict[tuple[Axis, Collective], _Calls] = {}
        for calls in self._calls(settings, batches):
            if calls.number and self._mesh.size(calls.axis) > 1:
                key = (calls.axis, calls.collective)
                if earlier := totals.get(key):
                    calls = _Calls(*key, earlier.number + calls.number, earlier.size + calls.size)
                totals[key] = calls
        return list(totals.values())

    def _straggling_axes(self) -> int:
        axes = BLOCK_AXES
        # Where communication does not overlap with compute, replicas also wait at each unit's all-reduce.
        if not self._hardware.overlap and sum(count for _, count in self._footprint.unit_counts) > 1:
            axes = (*axes, Axis.REPLICATE)
        return len(self._mesh.active(axes))

    def _offload_seconds(self, settings: Settings, batches: MicroBatches, compute: float) -> float:
        """What compute does not hide of the copies, which have a forward pass one way and a backward pass the other."""
        offloaded = sum(each.saved * each.length for each in self._offloaded(settings))
        one_way = offloaded * batches.step_tokens / batches.tokens / self._hardware.host_bandwidth
        forward = compute / (3 + settings.checkpointed_blocks / self._blocks)
        return 2 * one_way - self._hardware.overlap * (min(one_way, forward) + min(one_way, compute - forward))

    def seconds(self, settings: Settings) -> float:
        hardware, offloaded = self._hardware, self._footprint.offloaded
        batches = micro_batches_of(self._job, self._mesh, settings.micro_batch_tokens)
        compute = self._compute_seconds(settings, batches)
        blocking = 0.0
        overlappable = 0.0
        for calls in self._traffic(settings, batches):
            blocking += calls.number * hardware.call_seconds
            if calls.axis in LAYER_AXES or calls.collective == "all_to_all":
                blocking += self._transfer(calls).seconds
            else:
                overlappable += self._transfer(calls).seconds
        overlappable += batches.count * (2 * offloaded.parameters + offloaded.gradients) / hardware.host_bandwidth
        blocking += _OPTIMIZER_PASSES * offloaded.gradients / hardware.host_bandwidth
        blocking += _STRAGGLER_LOSS * compute * self._straggling_axes()
        blocking += (1 - hardware.overlap) * _SELECTION_SECONDS * settings.selective_blocks * batches.count
        if settings.offloads_activations:
            blocking += self._offload_seconds(settings, batches, compute)
        overlapped = hardware.overlap * min(compute, overlappable)
        return compute + overlappable - overlapped + blocking

    def speed(self, settings: Settings) -> Speed:
        batches = micro_batches_of(self._job, self._mesh, settings.micro_batch_tokens)
        traffic = (
            Traffic(
                axis=calls.axis,
                collective=calls.collective,
                calls=round(calls.number),
                sent_bytes=round(self._transfer(calls).sent_bytes),
                crosses_nodes=self._ranks_in_node(calls.axis) < self._mesh.size(calls.axis),
                seconds=rounded(self._transfer(calls).seconds),
            )
            for calls in self._traffic(settings, batches)
        )
        flops = model_flops(self._job, self._footprint)
        return Speed(
            step_seconds=rounded(self.seconds(settings)),
            compute_seconds=rounded(self._compute_seconds(settings, batches)),
            micro_batches=batches.count,
            traffic=tuple(traffic),
            token_flops=flops.token if flops else None,
            attention_flops=flops.attention if flops else 0.0,
            peak_flops=self._peak_flops if self._job.cluster.device in GPUS else None,
        )


def rounded(seconds: float) -> float:
    """To four significant digits."""
    return float(f"{seconds:.4g}")
