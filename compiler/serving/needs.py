"""The engine, the GPU and the load that a mapping is judged against."""

from dataclasses import dataclass, field, replace

from shardplan.compiler.devices import Hardware
from shardplan.compiler.serving.arguments import Arguments
from shardplan.compiler.serving.engine import Engine, EngineStart
from shardplan.compiler.serving.engines import ENGINES
from shardplan.schemas.diagnostic import Diagnostics
from shardplan.schemas.serving import CacheDType, ParallelMapping
from shardplan.schemas.serving.adapter import ServedAdapter
from shardplan.schemas.serving.shape import ServingShape

USUAL_NODE = 8
# These come four to a node, and NVLink joins the nodes of a rack.
_RACK_SCALE, RACK_SCALE_NODE, _RACK = ("gb200", "gb300"), 4, 72


def node_size_of(name: str) -> int | None:
    """The GPUs in a node, if the name of a device or of a kind of node tells."""
    return RACK_SCALE_NODE if any(each in name.lower() for each in _RACK_SCALE) else None


def pod_size(mapping: ParallelMapping, node_size: int) -> int:
    """The most GPUs in a node, such that all nodes have as many and no group is split unevenly."""
    groups = (mapping.tensor_size, mapping.stage_devices)
    return max(
        gpus
        for gpus in range(1, min(mapping.devices, node_size) + 1)
        if mapping.devices % gpus == 0 and all(group % gpus == 0 or gpus % group == 0 for group in groups)
    )


@dataclass(frozen=True)
class Needs:
    engine: Engine | None = None
    """None means that a mapping must be valid on every engine."""
    arguments: Arguments = field(default_factory=Arguments)
    """The engine's other arguments. Some change how it shards the model, or how much memory it needs."""
    replicate_kv_heads: bool = True
    memory_bytes: int | None = None
    """The memory of one GPU. Without it, memory is not checked."""
    cache_dtype: CacheDType = "bf16"
    """The KV cache's type, unless the arguments, the checkpoint or the engine set one."""
    context: int | None = None
    concurrency: int = 1
    device: str = ""
    hardware: Hardware | None = None
    """The GPU's peak rates. Without them, a mapping's rates are not estimated."""
    gpus_per_node: int | None = None
    """With it, the mappings that combine parallelism inside a node and across nodes are candidates too."""
    adapter: ServedAdapter | None = None

    @property
    def node_size(self) -> int:
        return self.gpus_per_node or node_size_of(self.device) or USUAL_NODE

    @property
    def linked_gpus(self) -> int:
        """How many GPUs reach each other without the network."""
        return _RACK if node_size_of(self.device) else self.node_size

    def start(self, engine: Engine, shape: ServingShape, mapping: ParallelMapping) -> EngineStart:
        """With the arguments that the adapter needs."""
        start = EngineStart(
            engine.version, self.arguments, shape, mapping, self.adapter, self.device, self.memory_bytes, self.node_size
        )
        return replace(start, arguments=engine.with_adapter(start, self.adapter)) if self.adapter else start

    @property
    def engines(self) -> tuple[Engine, ...]:
        return tuple(ENGINES.values()) if self.engine is None else (self.engine,)

    @property
    def argument_errors(self) -> Diagnostics:
        """Mistakes in the engine's arguments that rule out every mapping."""
        return tuple(error for engine in self.engines for error in engine.argument_errors(self.arguments))

    @property
    def load(self) -> str:
        """What the GPUs must have room for, worded for a message."""
        return f"{self.concurrency} x {self.context} tokens" if self.context else "the weights"
