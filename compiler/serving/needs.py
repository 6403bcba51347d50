"""The engine, the GPU and the load that a mapping is judged against."""

from dataclasses import dataclass, field

from shardplan.compiler.serving.arguments import Arguments
from shardplan.compiler.serving.engine import Engine
from shardplan.compiler.serving.engines import ENGINES
from shardplan.schemas.diagnostic import Diagnostics
from shardplan.schemas.serving import CacheDType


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
    """The KV cache's type, unless the arguments set one."""
    context: int | None = None
    concurrency: int = 1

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
