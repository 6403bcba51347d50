"""The kernels that a run tests on its real devices before it loads any weight, and what replaces one that fails."""

from typing import Annotated, Literal

from shardplan.schemas.base import Count, Frozen, Natural, Unhashed
from shardplan.schemas.gpus import FlashVersion
from shardplan.schemas.graph.hybrid import HybridShape
from shardplan.schemas.graph.probe import AttentionTerm

FastKernel = Literal[FlashVersion, "varlen", "flex", "fla", "fused_loss", "grouped_experts", "compiled_blocks"]
Replacement = Literal["FA2", "efficient", "eager", "reference_code", "unfused_loss", "looped_experts", "plain_blocks"]


class Fallback(Frozen):
    kernel: FastKernel
    instead: Replacement
    extra_bytes: Annotated[Natural, Unhashed.GUARD] = 0
    """How much more memory a device needs with the replacement, headroom included."""


class AttentionShape(Frozen):
    """Of one kind of attention layer, on one rank."""

    heads: Count
    kv_heads: Count
    head_dim: Count
    value_dim: Count


class DeviceChecks(Frozen):
    fallbacks: tuple[Fallback, ...] = ()
    """In the order in which their kernels are tested."""
    attention_shapes: tuple[AttentionShape, ...] = ()
    attention_terms: tuple[AttentionTerm, ...] = ()
    hybrid_shapes: tuple[HybridShape, ...] = ()
    blocks: Natural = 0
    """This many blocks from the first include one of each kind. Compiling is tested on them."""
