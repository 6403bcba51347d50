"""What shardplan must know about an engine. Each file in `engines/` fills this in."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from shardplan.compiler.serving.arguments import Arguments, Flag
from shardplan.compiler.serving.memory import MemoryFlags
from shardplan.schemas.serving import MAX_GPUS, ParallelMapping, Phase
from shardplan.schemas.serving.shape import ExpertDesign

PREFILL_TOKENS_PER_RANK = 32768

# Over what an MLP outside the routed experts is cut: the attention's tensor size, every GPU of the mapping,
# nothing, or as many of the attention's GPUs as leave whole quantisation blocks.
MlpCut = Literal["tensor", "all", "whole", "whole_blocks"]


@dataclass(frozen=True)
class Rules:
    """Where engines differ. The defaults are the strictest common case."""

    mlp_cut: MlpCut = "tensor"
    deepseek_dense_cut: MlpCut = "tensor"
    deepseek_shared_cut: MlpCut = "tensor"
    mlp_hint: str = ""
    """How to make the engine leave those MLPs whole."""
    uneven_experts: frozenset[ExpertDesign] = frozenset()
    redundant_experts: int = 0
    tensor_within_experts: frozenset[ExpertDesign] = frozenset()
    """Designs whose tensor size may not exceed the number of experts."""
    finest_expert_block: int | None = None
    """The engine re-expresses the experts' scales on smaller blocks, down to this size."""
    vocabulary: Literal["padded_to_64", "padded_in_recent_releases", "padded_to_fit"] = "padded_to_64"


@dataclass(frozen=True)
class Launch:
    """What to write into an engine's arguments."""

    mapping: ParallelMapping
    phase: Phase
    nodes: int = 1
    model_context: int | None = None
    serves_both_phases: bool = False
    """Such a worker may carry the limits of an earlier prefill edit, which would throttle decoding."""

    @property
    def gpus_per_pod(self) -> int:
        return self.mapping.devices // self.nodes


@dataclass(frozen=True)
class Engine:
    name: str
    title: str
    model_flag: Flag
    settings_file_flag: Flag
    """Names a file that may hold parallel settings which the flags do not override."""
    limit_flags: tuple[Flag, Flag]
    """The batch and token limits, which a prefill edit sets."""
    memory_flags: MemoryFlags
    rules: Callable[[Arguments], Rules]
    write: Callable[[Arguments, Launch], Arguments]
    """For a Dynamo worker."""
    read: Callable[[Arguments], ParallelMapping | None]
    """None if the arguments describe a layout that is not TP, TEP or DEP."""
    server: tuple[str, ...]
    """The engine's own server, without Dynamo: the words before the model."""
    write_for_server: Callable[[Arguments, Launch], Arguments]
    as_flags: Callable[[Arguments], Arguments] = field(default=lambda arguments: arguments)
    """For reading: the settings that count, as plain flags, whichever way they were given."""

    @property
    def module(self) -> str:
        return f"dynamo.{self.name}"


def is_gpu_count(size: int) -> bool:
    return 1 <= size <= MAX_GPUS


def has_stale_limits(
    launch: Launch,
    previous: ParallelMapping | None,
    found: tuple[object, ...],
    limits_for: Callable[[ParallelMapping], tuple[int, int]],
) -> bool:
    """Whether the batch and token limits are exactly those of a prefill edit, and so not the user's own."""
    written = (tuple(map(str, limits_for(mapping))) for mapping in (previous, launch.mapping) if mapping is not None)
    return launch.serves_both_phases and tuple(map(str, found)) in written
