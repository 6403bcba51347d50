"""The model as data: what `inspect` records, and all that the compiler knows of a model."""

from re import Pattern
from typing import Annotated, Literal

from pydantic import Field

from shardplan.schemas.base import Frozen, Rule, Versioned
from shardplan.schemas.graph.activations import Activations
from shardplan.schemas.graph.families import ModelOfFamily
from shardplan.schemas.graph.modules import Experts, Module, Parameter
from shardplan.schemas.graph.probe import FailedProbe, Probe
from shardplan.schemas.graph.sources import Source
from shardplan.schemas.graph.tokenizer import TokenizerRecord


class DeclaredPlans(Frozen):
    units: tuple[Rule, ...] = ()
    tensor: tuple[Rule, ...] = ()


class FourBit(Frozen):
    """What a checkpoint stores in bitsandbytes' 4 bits."""

    values: Literal["nf4", "fp4"]
    double_quantized: bool
    weights: tuple[str, ...]
    """The parameters whose stored values and scales can be kept as they are."""


class Quantization(Frozen):
    method: str
    block: tuple[int, int] | None = None
    four_bit: FourBit | None = None


class StoredNames(Frozen):
    """How the names in weight files may differ from the model's own."""

    prefix: str = ""
    """A stored name may have it or lack it."""
    converted: tuple[Pattern[str], ...] = ()
    """Stored tensors that match are renamed, joined or split as they load, and keep their number of elements."""


class ModelGraph(ModelOfFamily):
    architecture: str
    config: str
    """The text of config.json. The runtime builds from this, even if the source has changed since."""
    saved_from: str | None = None
    """The class that the config names, if that one has no language-model head."""
    remote_code: bool = False
    max_positions: int | None = None
    rescales_past: int | None = None
    """Past this length, the position encoding depends on the longest example in the batch."""
    drops_layers: bool = False
    """The config asks for LayerDrop."""
    quantization: Quantization | None = None
    stored_names: StoredNames | None = None
    """None: unknown, so the weights' shapes are checked only as they load."""
    embedding: str | None = None
    final_norm: str | None = None
    head: str | None = None
    blocks: tuple[str, ...]
    towers: tuple[str, ...] = ()
    """Modules that text does not reach, such as a vision encoder."""
    declared: DeclaredPlans = DeclaredPlans()
    probe: Annotated[Probe | FailedProbe, Field(discriminator="kind")] | None = None
    """Only a language model is probed."""
    activations: Activations | None = None
    """None: the model does not run on fake tensors."""
    modules: tuple[Module, ...]
    """Parents before children, without the root."""
    parameters: tuple[Parameter, ...]

    @property
    def standard_experts(self) -> tuple[str, ...]:
        return tuple(module.name for module in self.modules if isinstance(module, Experts) and module.dispatchable)


class ModelLock(Versioned):
    """A graph, and where its weights are."""

    kind: Literal["lock"] = "lock"
    source: Source
    graph: ModelGraph
    tokenizer: TokenizerRecord | None = None
    """None: the source had none that loads, or the lock file is of format 1."""
    config_file: str | None = None
    """The path of the graph's config in a source that is a folder. Format 1 did not record it."""
