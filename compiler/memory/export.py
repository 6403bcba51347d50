"""The memory that it takes to gather the trained model and save it."""

import math
from collections import Counter
from functools import cached_property
from typing import NamedTuple

from shardplan.compiler.job import Job
from shardplan.compiler.memory.footprint import Footprint
from shardplan.compiler.memory.sizes import FP32
from shardplan.schemas.merging import weights_to_merge
from shardplan.schemas.names import enclosing
from shardplan.schemas.peft_layout import whole_matrices_for_peft
from shardplan.schemas.plan.adapters import exports_whole_model
from shardplan.schemas.plan.layout import EXPORT_FILE_BYTES, GATHER_PIECE_BYTES
from shardplan.schemas.precision import DTYPE_BYTES

# For each element of a weight that is being merged: in fp32 the weight and the result, and the result in bf16.
_MERGING_BYTES = 2 * FP32 + DTYPE_BYTES["bf16"]


class _ExportedTensor(NamedTuple):
    name: str
    elements: int
    size: int
    is_merged: bool
    is_sent: bool
    """Between ranks, and so through the device."""
    blocks: int
    """How many blocks have such a tensor: the footprint keeps one block of each kind."""


class ExportBytes:
    def __init__(self, job: Job, footprint: Footprint) -> None:
        """`footprint` is that of the whole model: every rank of a pipeline takes part in each gather."""
        self._job, self._footprint = job, footprint
        adapters = job.placing.network.adapters
        self._exports_whole_model = exports_whole_model(adapters)

    @cached_property
    def _exported(self) -> list[_ExportedTensor]:
        exported = []
        adapters, counts = self._job.placing.network.adapters, self._footprint.parameter_counts
        for_peft = whole_matrices_for_peft(adapters)
        merges = bool(adapters) and self._exports_whole_model
        merged = weights_to_merge(adapters, (local.parameter for local, _ in counts)) if merges else set()
        has_other_ranks, is_pipelined = self._job.cluster.devices > 1, self._footprint.mesh.pipeline > 1
        for local, count in counts:
            parameter = local.parameter
            if self._exports_whole_model or parameter.trainable or parameter.origin.base_name in for_peft:
                elements = math.prod(parameter.unpacked or parameter.shape)
                dtype = parameter.compute_dtype if self._exports_whole_model else parameter.dtype
                size = elements * DTYPE_BYTES[self._job.dtypes.compute if parameter.unpacked else dtype]
                is_merged = parameter.name in merged
                is_sent = bool(parameter.splits) or is_pipelined or (has_other_ranks and merges)
                exported.append(_ExportedTensor(parameter.name, elements, size, is_merged, is_sent, blocks=count))
        return exported

    def _merging_bytes(self, largest_layer: int) -> int:
        """On a node. Each rank keeps the adapters, and merges one weight at a time out of a file's worth of layers."""
        merged = [tensor for tensor in self._exported if tensor.is_merged]
        if not merged:
            return 0
        ranks, counts = self._job.cluster.devices_per_node, self._footprint.parameter_counts
        added = sum(local.parameter.elements * count for local, count in counts if not local.parameter.origin.base_name)
        largest_first = sorted((tensor.elements for tensor in merged for _ in range(tensor.blocks)), reverse=True)
        in_a_file = (EXPORT_FILE_BYTES + largest_layer) // DTYPE_BYTES[self._job.dtypes.compute]
        return ranks * added * FP32 + min(sum(largest_first[:ranks]), in_a_file) * _MERGING_BYTES

    @cached_property
    def device_bytes(self) -> int:
        """Beside the state."""
        largest_gather = max((tensor.size for tensor in self._exported if tensor.is_sent), default=0)
        if self._exports_whole_model:
            largest_gather = min(largest_gather, GATHER_PIECE_BYTES)
        # A gather's output is copied once more, to remove its padding or restore its order.
        return 2 * largest_gather

    @cached_property
    def host_bytes(self) -> int:
        """On a node."""
        blocks = set(self._job.placing.graph.blocks)
        layers: Counter[str | None] = Counter()
        for tensor in self._exported:
            layers[enclosing(tensor.name, blocks)] += tensor.size
        total = sum(tensor.size * tensor.blocks for tensor in self._exported)
        largest_layer = max(layers.values(), default=0)
        # The node keeps one file's worth of layers, and two more copies of one.
        export = min(total, EXPORT_FILE_BYTES) + 2 * largest_layer + self._merging_bytes(largest_layer)
        return export if self._exports_whole_model else total
