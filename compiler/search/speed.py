"""A model of one step's time: arithmetic, passes over memory, and collectives inside and between nodes."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from shardplan.compiler.devices import hardware_of
from shardplan.compiler.job import Job, MicroBatches, Settings, micro_batches_of
from shardplan.compiler.memory.footprint import Footprint
from shardplan.compiler.memory.replay import defers, frees
from shardplan.compiler.memory.sizes import UnitBytes
from shardplan.schemas.mesh import LAYER_AXES, Axis
from shardplan.schemas.plan.estimates import Speed, Traffic
from shardplan.schemas.precision import DTYPE_BYTES

Collective = Literal["all_gather", "reduce_scatter", "all_reduce", "all_to_all"]
# Bytes that norms, residuals and activation functions move for each byte of a block's hidden state, in one pass.
_ELEMENTWISE_PASSES = 48
# A fused optimizer reads the weight, the gradient and two moments, and writes three; clipping adds three more.
_OPTIMIZER_PASSES = 10
# Along an axis that talks in every layer, each rank keeps waiting for the slowest. This share of compute is lost.
_WAITING = 0.03


class _Calls(NamedTuple):
    axis: Axis
    collective: Collective
    number: float
    size: float
    """The bytes of all of them, as whole tensors."""


class SpeedModel:
    def __init__(self, job: Job, footprint: Footprint, hidden_size: int) -> None:
        self._job, self._footprint, self._mesh = job, footprint, footprint.mesh
        self._hardware = hardware_of(job.cluster)
        self._hidden = hidden_size * DTYPE_BYTES[job.dtypes.compute]
        self._blocks = max(len(footprint.stages) - 2, 1)

    def _passes(self, settings: Settings, is_block: bool, has_backward: bool) -> tuple[float, bool]:
        """How often a stage runs forward, on average, and whether it runs backward."""
        return 1 + has_backward * is_block * settings.recomputed / self._blocks, has_backward

    def elementwise_seconds(self, settings: Settings) -> float:
        """For one token, in all that the blocks do besides matmuls and attention."""
        passes = 0.0
        for stage, count in self._footprint.counted:
            if isinstance(stage.kind, int):
                forwards, backward = self._passes(settings, True, stage.has_backward)
                passes += count * (forwards + 2 * backward)
        return passes * _ELEMENTWISE_PASSES * self._hidden / self._hardware.memory_bandwidth

    def _compute(self, settings: Settings, batches: MicroBatches) -> float:
        hardware, footprint = self._hardware, self._footprint
        operations = fixed = moved = 0.0
        for stage, count in footprint.counted:
            work, is_block = stage.work, isinstance(stage.kind, int)
            forwards, backward = self._passes(settings, is_block, stage.has_backward)
            weights = 2 * (work.multiplies * (forwards + backward) + work.trained_multiplies)
            attention = 2 * work.attention_width * batches.length * (forwards + 2.5 * backward)
            operations += count * (weights + attention)
            is_trained = work.trained_multiplies / max(work.multiplies, 1)
            fixed += count * 2 * work.matrix_elements * (forwards + backward + is_trained)
        # Reading a matrix, each expert's included, costs as much as multiplying it by a few more tokens.
        operations = (
            operations * batches.step_tokens + fixed * batches.count * hardware.overhead_tokens * self._mesh.tensor
        )
        for unit, count in footprint.units:
            gathers, reductions = self._visits(unit, settings, batches)
            # Copies into and out of the collectives' buffers, and gradients added to earlier ones.
            copies = 2 * unit.weights * gathers + (2 + 4 / unit.shards) * unit.reduced * reductions
            moved += count * (copies + 3 * unit.reduced * (batches.count - reductions))
        moved += _OPTIMIZER_PASSES * footprint.on_device.gradients
        rate = hardware.bf16_flops if self._job.dtypes.matmul == "bf16" else hardware.fp32_flops
        elementwise = self.elementwise_seconds(settings) * batches.step_tokens
        return operations / (rate * hardware.efficiency) + moved / hardware.memory_bandwidth + elementwise

    @staticmethod
    def _visits(unit: UnitBytes, settings: Settings, batches: MicroBatches) -> tuple[int, int]:
        """How often a step gathers the unit, and reduces it."""
        if defers(unit, settings):
            return 1, 1
        return batches.count * (1 + frees(unit, settings)), batches.count * (unit.reduced > 0)

    def _calls(self, settings: Settings, batches: MicroBatches) -> Iterator[_Calls]:
        for unit, count in self._footprint.units:
            gathers, reductions = self._visits(unit, settings, batches)
            if unit.shards > 1:
                yield _Calls(unit.axis, "all_gather", count * gathers, count * gathers * unit.weights)
                yield _Calls(unit.axis, "reduce_scatter", count * reductions, count * reductions * unit.reduced)
            yield _Calls(Axis.REPLICATE, "all_reduce", count * (unit.reduced > 0), count * unit.reduced / unit.shards)
        for stage, count in self._footprint.counted:
            forwards, backward = self._passes(settings, isinstance(stage.kind, int), stage.has_backward)
            passes, work = count * (forwards + backward), stage.work
            sums = count * (forwards * work.tensor_sums + backward * work.gradient_sums)
            calls = batches.count * (sums + passes * work.adapter_sums)
            yield _Calls(Axis.TENSOR, "all_reduce", calls, sums * batches.step_tokens * self._hidden)
            hidden = passes * batches.step_tokens * self._hidden
            if work.dispatched:
                sent = 2 * hidden * work.dispatched / self._mesh.tensor
                yield _Calls(Axis.EXPERT, "all_to_all", 3 * passes * batches.count, sent)
                yield _Calls(Axis.TENSOR, "all_gather", passes * batches.count, hidden)

    def _neighbours(self, axis: Axis) -> int:
        """How many of a group's ranks share a node."""
        mesh, per_node = self._mesh, self._job.cluster.devices_per_node
        span = mesh.stride(axis) * mesh.size(axis)
        if self._job.cluster.nodes == 1 or per_node % span == 0:
            return mesh.size(axis)
        return max(min(per_node // mesh.stride(axis), mesh.size(axis) - 1), 1)

    def _timed(self, calls: _Calls) -> tuple[float, float]:
        """The bytes that a rank sends, and the seconds that it takes."""
        hardware, ranks, near = self._hardware, self._mesh.size(calls.axis), self._neighbours(calls.axis)
        rounds = 2 if calls.collective == "all_reduce" else 1
        sent = rounds * calls.size * (ranks - 1) / ranks
        if calls.collective == "all_to_all":
            far, hops = calls.size * (ranks - near) / ranks, 1 + ranks // near
        else:  # a ring leaves each node once for every `near` ranks
            far, hops = sent / near * (near < ranks), rounds * (ranks - 1)
        seconds = max(sent / hardware.link_bandwidth, far / hardware.network_bandwidth)
        return sent, seconds + calls.number * hops * hardware.hop_seconds

    def _traffic(self, settings: Settings, batches: MicroBatches) -> list[_Calls]:
        joined: dict[tuple[Axis, Collective], _Calls] = {}
        for calls in self._calls(settings, batches):
            if calls.number and self._mesh.size(calls.axis) > 1:
                known = joined.get(calls[:2], calls._replace(number=0, size=0))
                joined[calls[:2]] = _Calls(*calls[:2], known.number + calls.number, known.size + calls.size)
        return list(joined.values())

    def seconds(self, settings: Settings) -> float:
        hardware, offloaded = self._hardware, self._footprint.offloaded
        batches = micro_batches_of(self._job, self._mesh, settings.micro_batch_tokens)
        compute, waited, beside = self._compute(settings, batches), 0.0, 0.0
        for calls in self._traffic(settings, batches):
            waited += calls.number * hardware.call_seconds
            if calls.axis in LAYER_AXES:
                waited += self._timed(calls)[1]
            else:
                beside += self._timed(calls)[1]
        beside += batches.count * (2 * offloaded.parameters + offloaded.gradients) / hardware.host_bandwidth
        waited += _OPTIMIZER_PASSES * offloaded.gradients / hardware.host_bandwidth
        # Where nothing overlaps, replicas also wait at each unit's reduction.
        replicas_wait = not hardware.overlap and sum(count for _, count in self._footprint.units) > 1
        talking = [Axis.SHARD, *LAYER_AXES]
        if replicas_wait:
            talking.append(Axis.REPLICATE)
        waited += _WAITING * compute * len(self._mesh.active(talking))
        return compute + beside - hardware.overlap * min(compute, beside) + waited

    def speed(self, settings: Settings) -> Speed:
        batches = micro_batches_of(self._job, self._mesh, settings.micro_batch_tokens)
        traffic = (
            Traffic(
                axis=calls.axis,
                collective=calls.collective,
                calls=round(calls.number),
                sent_bytes=round(self._timed(calls)[0]),
                crosses_nodes=self._neighbours(calls.axis) < self._mesh.size(calls.axis),
                seconds=_rounded(self._timed(calls)[1]),
            )
            for calls in self._traffic(settings, batches)
        )
        return Speed(
            step_seconds=_rounded(self.seconds(settings)),
            compute_seconds=_rounded(self._compute(settings, batches)),
            micro_batches=batches.count,
            traffic=tuple(traffic),
        )


def _rounded(seconds: float) -> float:
    return float(f"{seconds:.4g}")
