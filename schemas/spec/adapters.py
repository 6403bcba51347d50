"""Adapter schemes, as a spec asks for them."""

from typing import Annotated, Literal

from pydantic import Field, Tag

from shardplan.schemas.base import Count, Fraction, Frozen, Integer, NonNegative, Positive, Text, chosen_by

Init = Literal["kaiming", "xavier", "normal", "gaussian", "zero"]
Side = Literal["pre", "post"]
PositionStrategy = Literal["add", "biasadd", "concat", "mlpconcat"]
Targets = Annotated[tuple[Text, ...], Field(min_length=1)]


class AdapterBase(Frozen):
    init_from: Text | None = None
    """A folder with an adapter of the same shape, whose weights this one starts from."""


class Mergeable(AdapterBase):
    merge: bool = False
    """Export the base model with the adapter folded in."""


class PerLayer(AdapterBase):
    layers: Annotated[tuple[Integer, ...], Field(min_length=1)] | None = None
    """The blocks to adapt, counted from 0, or back from -1 for the last. Default: all."""


class Tieable(PerLayer):
    weight_tying: bool = False
    """All blocks share one set of weights."""
    position_strategy: PositionStrategy | None = None
    """How tied weights learn which block they are in."""


class LowRank(PerLayer):
    rank: Count = 16
    dropout: Fraction = 0.0
    dropout_position: Side = "pre"
    """On the adapter's input, or on its output."""
    init_a: Init = "kaiming"
    init_b: Init = "zero"
    targets: Targets = ("all",)
    """Roles (attention_qkv, mlp, all, ...), module names (q_proj), or `re:` and a pattern."""
    exclude: tuple[Text, ...] = ()
    """Layers to leave out, written like `targets`."""


class LanguageLora(LowRank, Tieable, Mergeable):
    alpha: Positive | None = None
    """The update is scaled by alpha / rank. Default: the rank."""
    variant: Literal["canonical", "nemo"] = "canonical"
    """`nemo` shares one A over query, key and value, and over gate and up."""
    rslora: bool = False
    """Scale by alpha / sqrt(rank)."""
    dora: bool = False
    """Also train the length of each row of the adapted weight."""


class Lora(LanguageLora):
    scheme: Literal["lora"] = "lora"


class QLora(LanguageLora):
    """LoRA on a base that is stored in 4 or 8 bits."""

    scheme: Literal["qlora"]
    quantize: Literal["all", "targets"] = "all"
    """Every linear layer but the head and all fused experts, or only the adapted ones."""
    quantize_experts: bool = True
    """false keeps fused experts at full width, as bitsandbytes does."""
    bits: Literal[4, 8] = 4
    """NF4, or int8 with a scale for each row."""


class SdLora(LowRank):
    """LoRA on a diffusion model's UNet."""

    scheme: Literal["sdlora"]
    network_alpha: NonNegative | None = None
    """The update is scaled by network_alpha / rank. Without it, or at 0, by 1."""


class Ia3(Mergeable, PerLayer):
    """Vectors that scale the keys, the values and the MLP's activations."""

    scheme: Literal["ia3"]


class PTuning(AdapterBase):
    """A learned prompt in front of every example."""

    scheme: Literal["ptuning"]
    virtual_tokens: Count = 10
    embedding_dim: Count = 1024
    bottleneck_dim: Count = 1024
    init_std: NonNegative = 0.023


class Bottleneck(Tieable):
    """A small MLP after each block's attention, and another after its MLP."""

    scheme: Literal["adapter"]
    rank: Count = 32
    dropout: Fraction = 0.0
    norm_position: Side | None = "pre"
    norm_type: Literal["layernorm", "mixedfusedlayernorm"] = "layernorm"
    """Both names give the same layer norm."""
    init_a: Init = "xavier"
    init_b: Init = "zero"


class MlpHead(Mergeable):
    """Scores a whole example, in place of predicting tokens."""

    scheme: Literal["mlp_head"]
    out_features: Count = 1
    """The number of classes, or 1 to predict a number."""


class Selective(Mergeable, PerLayer):
    """Trains some of the model's own weights."""

    scheme: Literal["selective"]
    targets: Targets
    """Roles, parts of parameter names (self_attn, bias, layers.*.mlp), or `re:` and a pattern for a whole name."""


class NoAdapter(Frozen):
    """Full fine-tuning."""

    scheme: Literal["none"] | None


class AdapterFile(Mergeable):
    """The adapters that another tool's config describes."""

    file: Text
    """A peft adapter_config.json or its folder, or a NeMo YAML with a `model.peft` section."""


Adapter = Annotated[
    Annotated[Lora, Tag("scheme=lora")]
    | Annotated[QLora, Tag("scheme=qlora")]
    | Annotated[Ia3, Tag("scheme=ia3")]
    | Annotated[PTuning, Tag("scheme=ptuning")]
    | Annotated[Bottleneck, Tag("scheme=adapter")]
    | Annotated[MlpHead, Tag("scheme=mlp_head")]
    | Annotated[Selective, Tag("scheme=selective")]
    | Annotated[SdLora, Tag("scheme=sdlora")]
    | Annotated[NoAdapter, Tag("scheme=none")],
    chosen_by("scheme", default="lora"),
]
