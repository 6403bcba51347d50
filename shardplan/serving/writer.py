"""What `deploy` needs to know to write an engine's arguments. Each file in `engines/` fills this in."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from shardplan.compiler.serving.arguments import Arguments, Flag, as_json_object
from shardplan.schemas.serving import ParallelMapping, Phase
from shardplan.schemas.serving.adapter import ServedAdapter
from shardplan.schemas.serving.shape import ServingShape
from shardplan.schemas.serving.versions import Version

PREFILL_TOKENS_PER_RANK = 32768


@dataclass(frozen=True)
class Launch:
    """What to write into an engine's arguments."""

    mapping: ParallelMapping
    phase: Phase
    shape: ServingShape
    version: Version
    nodes: int = 1
    serves_both_phases: bool = False
    """Such a worker may still have the limits of an earlier prefill edit, which would throttle decoding."""

    @property
    def gpus_per_pod(self) -> int:
        return self.mapping.devices // self.nodes


@dataclass(frozen=True)
class NamedAdapter:
    name: str
    """What requests give as their model."""
    path: str
    settings: ServedAdapter


@dataclass(frozen=True)
class ArgumentWriter:
    """Writes a mapping into arguments in which the engine's `argument_errors` found nothing."""

    model_flag: Flag
    settings_file_flag: Flag
    """Names a file that may hold parallel settings which the flags do not override."""
    worker_file_flag: Flag
    """Names the settings file of a Dynamo worker."""
    with_settings: Callable[[Arguments, Mapping[str, object]], Arguments]
    """The arguments that have the same effect as these and that file's settings together."""
    limit_flags: tuple[Flag, Flag]
    """The batch and token limits, which a prefill edit sets."""
    has_mapping: Callable[[Arguments, Launch], bool]
    """Whether a Dynamo worker's arguments already set the mapping, in flags that its release takes."""
    write_for_dynamo: Callable[[Arguments, Launch], Arguments]
    server_command: tuple[str, ...]
    """Starts the engine's own server, without Dynamo. The model comes next."""
    write_for_server: Callable[[Arguments, Launch], Arguments]
    name_adapter: Callable[[Arguments, Launch, NamedAdapter], Arguments]
    """Makes the engine's own server load the adapter as it starts."""
    name_adapter_for_dynamo: Callable[[Arguments, Launch, NamedAdapter], Arguments] | None = None
    """None if Dynamo loads adapters only into a running worker."""


def same_layout(found: ParallelMapping | None, wanted: ParallelMapping) -> bool:
    """With one GPU in a stage, TP, TEP and DEP are the same."""
    if found is None or (found.devices, found.stages) != (wanted.devices, wanted.stages):
        return False
    return found == wanted or wanted.stage_devices == 1


def with_leading_flags(arguments: Arguments, settings: Mapping[str, object]) -> Arguments:
    """For a file whose keys are the names of flags, and which the command line overrides."""
    words = []
    for key, value in settings.items():
        if value is not False and value is not None:
            values = [] if value is True else value if isinstance(value, list) else [value]
            words += [f"--{key}", *map(str, values)]
    return Arguments((*words, *arguments.words))


def described_adapter(entry: str, name_key: str, path_key: str) -> dict[str, object]:
    """An entry of a list of adapters, which is JSON, NAME=PATH or a path."""
    if (described := as_json_object(entry)) is not None:
        return described
    name, _, path = entry.partition("=")
    return {name_key: name, path_key: path or name}


def with_listed(arguments: Arguments, flag: Flag, entries: list[str]) -> Arguments:
    """Sets the values of a flag that takes many."""
    if sorted(entries) == sorted(arguments.items(flag)):
        return arguments
    return arguments.without(flag).adding(flag, *entries)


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
