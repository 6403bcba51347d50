"""What the optimizer's step needs on one rank, beyond one pass over the weights, their gradients and its state."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardplan.compiler.job import Job
from shardplan.compiler.memory.sizes import FP32, LocalParameter
from shardplan.schemas.arithmetic import ceil_div
from shardplan.schemas.mesh import Axis, Mesh
from shardplan.schemas.optimizers import PIECE_ELEMENTS, Muon, Optimizer, state_tensors
from shardplan.schemas.plan.muon import MatrixStack
from shardplan.schemas.precision import DTYPE_BYTES

_BF16 = DTYPE_BYTES["bf16"]
# Expanding a piece to fp32, updating it and rounding it again reads or writes each fp32 copy about this often.
_PASSES_OVER_A_PIECE = 6


class OptimizerStep(NamedTuple):
    scratch_bytes: int
    """On the device, at the step's peak."""
    copied_bytes: int
    """Memory traffic of the fp32 copies of what is stored in bf16."""
    flops: int
    """Of Muon's iterations, in bf16."""
    exchanges: tuple[tuple[Axis, int, int], ...]
    """Muon's all-to-alls: the axis, the number of calls, and the bytes that a rank gives to them all."""


def _matrices_by_stack(parameters: Sequence[tuple[LocalParameter, int]], mesh: Mesh) -> Counter[MatrixStack]:
    """How many matrices of each kind a rank has parts of."""
    matrices: Counter[MatrixStack] = Counter()
    for local, count in parameters:
        parameter = local.parameter
        experts = parameter.box(mesh, mesh.coordinates(0))[:-2]
        matrices[MatrixStack.of(parameter, mesh)] += count * (len(experts[0]) if experts else 1)
    return matrices


def _muon_step(matrices: Counter[MatrixStack], iterations: int, mesh: Mesh, is_on_cpu: bool) -> OptimizerStep:
    scratch = flops = 0
    exchanges = []
    for stack, count in matrices.items():
        short, long = sorted((stack.rows, stack.columns))
        whole_bytes, ranks = short * long * _BF16, stack.sharing_ranks(mesh)
        part_bytes = whole_bytes // mesh.size(*(split.axis for split in stack.splits))
        at_once = min(stack.at_once(mesh), count)
        own, parts = ceil_div(at_once, ranks), at_once * part_bytes
        # An iteration holds its input, its result and a square matrix. A CPU has those in fp32, and rounds a copy.
        iteration = (7 * long + 2 * short if is_on_cpu else 2 * long + short) * short * _BF16
        iterating = parts + own * (iteration + len(stack.splits) * whole_bytes)
        scratch = max(scratch, iterating, 3 * parts if ranks > 1 else 0)
        flops += ceil_div(count, ranks) * iterations * (4 * long + 2 * short) * short * short
        batches, size = ceil_div(count, at_once), count * part_bytes
        exchanges += [(axis, batches, size) for axis in stack.copied_along]
        exchanges += [(split.axis, 2 * batches, 2 * size) for split in stack.splits]
    return OptimizerStep(scratch, 0, flops, tuple(exchanges))


def _expanded_tensors(local: LocalParameter, rule: Optimizer) -> int:
    """How many of a parameter's tensors are copied to fp32: the weight, its gradient, and any state in bf16."""
    if local.parameter.dtype != "bf16":
        return 0
    return 2 + sum(tensor.dtype == "bf16" for tensor in state_tensors(rule, "bf16"))


def optimizer_step(
    parameter_counts: Sequence[tuple[LocalParameter, int]], rules: Mapping[str, Optimizer], job: Job, mesh: Mesh
) -> OptimizerStep:
    optimizer = job.training.optimizer
    if job.dtypes.storage == "fp32" and not isinstance(optimizer, Muon):
        return OptimizerStep(0, 0, 0, ())
    trained = [(local, count) for local, count in parameter_counts if local.parameter.trainable]
    for_muon = [(local, count) for local, count in trained if isinstance(rules[local.parameter.name], Muon)]
    iterations = optimizer.ns_steps if isinstance(optimizer, Muon) else 0
    muon = _muon_step(_matrices_by_stack(for_muon, mesh), iterations, mesh, job.cluster.device_type == "cpu")

    piece_elements = PIECE_ELEMENTS[job.cluster.device_type]
    in_pieces = copied = 0
    for local, count in trained:
        expanded = _expanded_tensors(local, rules[local.parameter.name])
        noise = 1 if expanded else 0
        in_pieces = max(in_pieces, (expanded + noise) * min(local.stored, piece_elements) * FP32)
        copied += count * expanded * local.stored * FP32 * _PASSES_OVER_A_PIECE
    return muon._replace(scratch_bytes=muon.scratch_bytes + in_pieces, copied_bytes=copied)
