"""The host memory that a rank holds while it gives one parameter its initial values."""

import math

from shardplan.compiler.job import Job
from shardplan.compiler.memory.sizes import FP32, LocalParameter
from shardplan.schemas.graph import ModelGraph
from shardplan.schemas.graph.modules import Experts
from shardplan.schemas.mesh import Axis, Mesh
from shardplan.schemas.names import enclosing, parent_of
from shardplan.schemas.origins import Stored
from shardplan.schemas.plan.layout import PlannedParameter

# For each element: in fp32 its value and its scale, the stored byte, and half of an index that looks up two FP4 values.
_DEQUANTIZING_BYTES = 2 * FP32 + 1 + 2


def _stays_fused_on_disk(name: str, graph: ModelGraph) -> bool:
    """The graph does not say how experts are stored. transformers stacks separate ones without transposing them."""
    return any(isinstance(each, Experts) and each.transposed and each.name == parent_of(name) for each in graph.modules)


def _dequantized_elements(parameter: PlannedParameter, read: int, graph: ModelGraph) -> int:
    """A rank expands only the elements that it reads, unless transformers has to rearrange the stored tensor."""
    shape, origin = parameter.unpacked or parameter.shape, parameter.origin
    if graph.quantization is None or not isinstance(origin, Stored) or not enclosing(origin.base_name, graph.blocks):
        return 0
    is_mxfp4 = graph.quantization.method == "mxfp4"
    if len(shape) < 3:
        return read if len(shape) == 2 and not is_mxfp4 else 0
    may_be_rearranged = not is_mxfp4 and _stays_fused_on_disk(origin.base_name, graph)
    return math.prod(shape) if may_be_rearranged else read


def _elements_read(local: LocalParameter, mesh: Mesh) -> int:
    """To quantise a matrix, a rank reads all of it. Of fused experts, it reads those that it has any bytes of."""
    parameter = local.parameter
    if parameter.unpacked is None:
        return local.stored
    if len(parameter.unpacked) == 2:
        return math.prod(parameter.unpacked)
    experts, _ = parameter.box(mesh, dict.fromkeys(Axis, 0))
    return len(experts) * math.prod(parameter.unpacked[1:])


def loading_bytes(local: LocalParameter, job: Job, mesh: Mesh) -> int:
    """A rank reads or samples its shard, and casts it."""
    read = _elements_read(local, mesh)
    dequantized = _dequantized_elements(local.parameter, read, job.placing.graph)
    return max(read * 2 * FP32, dequantized * _DEQUANTIZING_BYTES)
