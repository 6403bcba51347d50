"""Adapter schemes: as a spec asks for them, and as a plan resolves them."""

from typing import Annotated, Literal

from pydantic import Field, Tag

from shardplan.schemas.base import Count, Fraction, Frozen, Positive, Text, chosen_by


class Lora(Frozen):
    scheme: Literal["lora"]
    rank: Count = 16
    alpha: Positive | None = None
    """The update is scaled by alpha / rank. Default: the rank."""
    dropout: Fraction = 0.0
    variant: Literal["canonical"] = "canonical"
    targets: Annotated[tuple[Text, ...], Field(min_length=1)] = ("all",)
    """Roles (attention_qkv, mlp, all, ...) or module names (q_proj)."""


class NoAdapter(Frozen):
    """Full fine-tuning."""

    scheme: Literal["none"] | None


Adapter = Annotated[
    Annotated[Lora, Tag("scheme=lora")] | Annotated[NoAdapter, Tag("scheme=none")],
    chosen_by("scheme", default="lora"),
]


class ResolvedLora(Frozen):
    scheme: Literal["lora"] = "lora"
    rank: Count
    alpha: Positive
    dropout: Fraction
    modules: tuple[str, ...]


ResolvedAdapter = ResolvedLora
