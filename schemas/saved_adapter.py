"""The files of an exported adapter."""

from shardplan.schemas.base import Count, Versioned
from shardplan.schemas.graph.sources import HubSource, Source
from shardplan.schemas.plan.adapters import ResolvedAdapter
from shardplan.schemas.precision import DType

PEFT_CONFIG = "adapter_config.json"
PEFT_WEIGHTS = "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."
OWN_CONFIG = "shardplan_adapter.json"
OWN_WEIGHTS = "shardplan_adapter.safetensors"


class SavedAdapter(Versioned):
    source: Source
    """A folder's path is absolute."""
    architecture: str
    remote_code: bool
    own_module: bool = False
    precision: DType
    """The dtype that the base model computed in."""
    adapters: tuple[ResolvedAdapter, ...]
    vocab_size: Count | None = None
    """What the base model's vocabulary was extended to. None: it was left as it is."""

    @property
    def base_model(self) -> str:
        return self.source.id if isinstance(self.source, HubSource) else self.source.path
