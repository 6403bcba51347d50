"""What a verdict needs to know about an engine. Each file in `engines/` fills this in."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from shardplan.compiler.serving.arguments import Arguments
from shardplan.compiler.serving.engine_rules import EngineRules
from shardplan.compiler.serving.memory_settings import MemoryFlags
from shardplan.schemas.diagnostic import Diagnostics
from shardplan.schemas.serving import ParallelMapping
from shardplan.schemas.serving.adapter import AdapterFeature, ServedAdapter
from shardplan.schemas.serving.shape import ServingShape
from shardplan.schemas.serving.versions import Version, version_text


@dataclass(frozen=True)
class EngineStart:
    """What an engine is started with."""

    version: Version
    arguments: Arguments
    shape: ServingShape
    mapping: ParallelMapping
    adapter: ServedAdapter | None = None
    device: str = ""
    memory_bytes: int | None = None
    node_size: int | None = None


@dataclass(frozen=True)
class AdapterLimits:
    """Which LoRA adapters a release serves on a model."""

    features: frozenset[AdapterFeature] = frozenset()
    """The features that it applies correctly."""
    skipped: frozenset[AdapterFeature] = frozenset()
    """The layers that it loads without complaint, and then leaves unadapted."""
    most_rank: int | None = None
    takes_lora: bool = True
    """False if its class for the model takes no adapter at all."""


@dataclass(frozen=True)
class Engine:
    name: str
    title: str
    newest: Version
    """The newest release that the rules know."""
    memory_flags: MemoryFlags
    rules: Callable[[EngineStart], EngineRules]
    """The rules that apply once the mapping is deployed with these arguments."""
    adapter_limits: Callable[[Version, ServingShape], AdapterLimits]
    with_adapter: Callable[[EngineStart, ServedAdapter], Arguments]
    """The arguments, with those added that make room for the adapter. They do not yet name its folder."""
    argument_errors: Callable[[Arguments], Diagnostics] = lambda arguments: ()
    """Mistakes in the arguments that rule out every mapping."""
    as_flags: Callable[[Arguments], Arguments] = lambda arguments: arguments
    """Rewrites settings that were given in another form, such as JSON, as plain flags, so that they can be read."""
    release: Version | None = None
    """The release that the user named."""

    def at(self, release: Version | None) -> Self:
        return replace(self, release=release)

    @property
    def version(self) -> Version:
        return self.release or self.newest

    @property
    def release_title(self) -> str:
        return f"{self.title} {version_text(self.version)}"
