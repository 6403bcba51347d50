"""What `deploy` needs to know to write an engine's arguments. Each file in `engines/` fills this in."""

from collections.abc import Callable
from dataclasses import dataclass

from shardplan.compiler.serving.arguments import Arguments, Flag
from shardplan.schemas.serving import MAX_GPUS, ParallelMapping, Phase

PREFILL_TOKENS_PER_RANK = 32768


@dataclass(frozen=True)
class Launch:
    """What to write into an engine's arguments."""

    mapping: ParallelMapping
    phase: Phase
    nodes: int = 1
    model_context: int | None = None
    serves_both_phases: bool = False
    """Such a worker may still have the limits of an earlier prefill edit, which would throttle decoding."""

    @property
    def gpus_per_pod(self) -> int:
        return self.mapping.devices // self.nodes


@dataclass(frozen=True)
class ArgumentWriter:
    """Writes a mapping into arguments in which the engine's `argument_errors` found nothing."""

    model_flag: Flag
    settings_file_flag: Flag
    """Names a file that may hold parallel settings which the flags do not override."""
    limit_flags: tuple[Flag, Flag]
    """The batch and token limits, which a prefill edit sets."""
    write_for_dynamo: Callable[[Arguments, Launch], Arguments]
    server_command: tuple[str, ...]
    """Starts the engine's own server, without Dynamo. The model comes next."""
    write_for_server: Callable[[Arguments, Launch], Arguments]


def is_gpu_count(size: int) -> bool:
    return 1 <= size <= MAX_GPUS


def has_stale_limits(
    launch: Launch,
    previous: ParallelMapping | None,
    found: tuple[object, ...],
    prefill_limits: Callable[[ParallelMapping], tuple[int, int]],
) -> bool:
    """Whether the batch and token limits in `found` were left by a prefill edit, and so are not the user's own."""
    if not launch.serves_both_phases:
        return False
    mappings = [launch.mapping] if previous is None else [previous, launch.mapping]
    written = [tuple(map(str, prefill_limits(mapping))) for mapping in mappings]
    return tuple(map(str, found)) in written
