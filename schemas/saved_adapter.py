"""The files of an exported adapter."""

from typing import Literal

from shardplan.schemas.base import Frozen
from shardplan.schemas.graph.sources import HubSource, Source
from shardplan.schemas.plan.adapters import ResolvedAdapter
from shardplan.schemas.precision import DType

PEFT_CONFIG, PEFT_WEIGHTS, PEFT_PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
OWN_CONFIG, OWN_WEIGHTS = "shardplan_adapter.json", "shardplan_adapter.safetensors"


class SavedAdapter(Frozen):
    format_version: Literal[1] = 1
    source: Source
    """A folder's path is absolute."""
    architecture: str
    remote_code: bool
    own_module: bool = False
    precision: DType
    adapters: tuple[ResolvedAdapter, ...]

    @property
    def base_model(self) -> str:
        return self.source.id if isinstance(self.source, HubSource) else self.source.path
