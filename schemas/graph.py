"""The model as data: what `inspect` records, and all that the compiler knows of a model."""

import math
from enum import StrEnum
from typing import Annotated, Literal

from pydantic import Field

from shardplan.schemas.activations import Activations
from shardplan.schemas.base import Frozen, Rule

LOCK_FORMAT_VERSION = 1
# In a diffusers pipeline's folder.
PIPELINE_INDEX, UNET_CONFIG = "model_index.json", "unet/config.json"
UNET_WEIGHTS = "unet/diffusion_pytorch_model.safetensors"


class Role(StrEnum):
    ATTENTION_QKV = "attention_qkv"
    ATTENTION_DENSE = "attention_dense"
    MLP_FC1 = "mlp_fc1"
    MLP_FC2 = "mlp_fc2"
    MIXER = "mixer"
    """An input projection of a state-space, convolution or linear-attention layer."""


class Linear(Frozen):
    kind: Literal["linear"] = "linear"
    name: str
    inputs: int
    outputs: int
    transposed: bool = False
    """The weight is stored as (inputs, outputs)."""
    role: Role | None = None


class Attention(Frozen):
    kind: Literal["attention"] = "attention"
    name: str
    heads: int
    kv_heads: int
    head_dim: int


class Experts(Frozen):
    """Fused experts: every parameter below has the expert on dim 0."""

    kind: Literal["experts"] = "experts"
    name: str
    count: int
    per_token: int
    dispatchable: bool
    """It takes (tokens, expert ids, weights), so the tokens can come from other ranks."""
    transposed: bool = False
    """Its matrices are stored as (experts, inputs, outputs)."""


class Plain(Frozen):
    kind: Literal["container", "embedding", "norm", "other"]
    """A container has no forward."""
    name: str


Module = Annotated[Linear | Attention | Experts | Plain, Field(discriminator="kind")]


class Parameter(Frozen):
    name: str
    shape: tuple[int, ...]
    aliases: tuple[str, ...] = ()
    """The other names of a tied weight."""
    keep_fp32: bool = False
    """The model computes with it in fp32 at any precision."""
    fixed: bool = False
    """The model never trains it."""

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


class DeclaredPlans(Frozen):
    units: tuple[Rule, ...] = ()
    tensor: tuple[Rule, ...] = ()


class Quantization(Frozen):
    method: str
    block: tuple[int, int] | None = None


class LogitTransform(Frozen):
    """What the model does to the head's output x: scale * x, then cap * tanh(that / cap)."""

    scale: float = 1.0
    cap: float | None = None


class Routing(Frozen):
    """The terms of the usual load-balancing loss."""

    top_k: int
    coefficient: float


class Flow(Frozen):
    """What a linear layer's input is computed from, with no other linear layer between. All names are patterns."""

    layer: str
    sources: tuple[str, ...]
    """Linear layers, parameters and, for a block's input, that block."""
    averages_width: bool = False
    """A mean over the input's whole width is taken on the way, which a rank's share would get wrong."""


Batching = Literal["packed", "padded", "single"]
RowOrder = Literal["stacked", "grouped"]


class Probe(Frozen):
    """What forward passes of a shrunken copy showed. It does not depend on any spec."""

    kind: Literal["probe"] = "probe"
    version: Literal[1] = 1
    causal: bool = True
    batching: Batching = "packed"
    """The fastest way to batch examples that leaves each one's result unchanged."""
    eager_attention: bool = False
    """Attention has a soft cap, sinks or other terms that only the model's own formula keeps."""
    flash_attention: bool = True
    """No attention dropout, and keys as wide as values."""
    logits: LogitTransform | None = LogitTransform()
    """None: the loss must come from the model's own logits."""
    routing: Routing | None = None
    uncalled: tuple[str, ...] = ()
    """Patterns of modules whose forward never runs, so that hooks and adapters on them do nothing."""
    skips_weights: bool = False
    """Some weight outside the towers can be left without a gradient."""
    flows: tuple[Flow, ...] = ()
    reserved_positions: int | None = None
    """With a fixed table of positions, the rows that tokens cannot use. None: there is no such table."""
    fused_qkv: RowOrder | None = None
    """A fused projection's rows: all queries, keys and values in turn, or that for each key/value head."""


class FailedProbe(Frozen):
    kind: Literal["failed"] = "failed"
    version: Literal[1] = 1
    reason: str


class ModelGraph(Frozen):
    architecture: str
    config: str
    """The text of config.json. The runtime builds from this, whatever the source holds by then."""
    saved_from: str | None = None
    """The class that the config names, if that one has no language-model head."""
    remote_code: bool = False
    own_module: bool = False
    """The caller builds it and runs its forward pass."""
    latent_side: int | None = None
    """For a diffusers UNet, the side of the latent images that it was made for. None: it is not one."""
    vocab_size: int
    max_positions: int | None
    rescales_past: int | None = None
    """Past this length, the position encoding depends on the longest example in the batch."""
    drops_layers: bool = False
    """Its config asks for LayerDrop."""
    quantization: Quantization | None = None
    embedding: str | None
    final_norm: str | None
    head: str | None
    blocks: tuple[str, ...]
    towers: tuple[str, ...] = ()
    """Modules that text does not reach, such as a vision encoder."""
    declared: DeclaredPlans = DeclaredPlans()
    probe: Annotated[Probe | FailedProbe, Field(discriminator="kind")]
    activations: Activations | None = None
    """None: the model does not run on fake tensors."""
    modules: tuple[Module, ...]
    """Parents before children, without the root."""
    parameters: tuple[Parameter, ...]

    @property
    def standard_experts(self) -> tuple[str, ...]:
        return tuple(module.name for module in self.modules if isinstance(module, Experts) and module.dispatchable)


class HubSource(Frozen):
    kind: Literal["hub"] = "hub"
    id: str
    revision: str
    """The commit that was inspected."""
    has_weights: bool


class FolderSource(Frozen):
    kind: Literal["folder"] = "folder"
    path: str
    """Absolute, or relative to the file that holds this record."""
    has_weights: bool


Source = Annotated[HubSource | FolderSource, Field(discriminator="kind")]


class ModelLock(Frozen):
    """A graph, and where its weights are."""

    kind: Literal["lock"] = "lock"
    format_version: Literal[1] = 1
    source: Source
    graph: ModelGraph
