"""What running a shrunken copy of the model showed."""

from typing import Literal

from shardplan.schemas.base import Frozen
from shardplan.schemas.graph.hybrid import HybridKernel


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
    """A mean over the input's whole width is taken on the way, which would be wrong on a shard of it."""


class SequenceProbe(Frozen):
    """Whether the blocks can work on a share of the tokens, outside their sublayers. All names are patterns."""

    obstacle: str | None = None
    """Why they cannot."""
    sublayers: tuple[str, ...] = ()
    """The parts of a block that need all the tokens, such as its attention and its MLP."""
    last_layers: tuple[str, ...] = ()
    """The linear layers whose output is that of their sublayer."""


class ContextProbe(Frozen):
    """Whether all but attention can work on a share of the tokens."""

    obstacle: str | None = None
    """Why it cannot."""


class PipelineProbe(Frozen):
    """Whether each block can run with no other block's weights."""

    obstacle: str | None = None
    """Why it cannot."""
    stem: tuple[str, ...] = ()
    """The modules with weights that run before the blocks."""
    tail: tuple[str, ...] = ()
    """Those that run after them."""
    block_results: int = 0
    """The length of the tuple that a block returns. 0: it returns only its hidden states."""


Batching = Literal["packed", "padded", "single"]
AttentionKernel = Literal["varlen", "flex", "efficient", "strips", "sdpa", "eager"]
AttentionTerm = Literal["soft_cap", "sinks"]
RowOrder = Literal["stacked", "grouped"]


class Probe(Frozen):
    """What forward passes of a shrunken copy showed. It does not depend on any spec."""

    kind: Literal["probe"] = "probe"
    version: Literal[1] = 1
    causal: bool = True
    batching: Batching = "packed"
    """The fastest way to batch examples that leaves each one's result unchanged."""
    eager_attention: bool = False
    """Attention has terms that SDPA lacks."""
    attention_terms: tuple[AttentionTerm, ...] = ()
    """Those terms, if they are all that the model's own formula adds."""
    flash_attention: bool = True
    """No attention dropout."""
    narrow_values: bool = False
    """Some attention's values are not as wide as its keys."""
    replaceable_attention: bool = False
    """Another attention function gives the same results on padded batches. A model that packs always allows one."""
    hybrid_kernels: tuple[HybridKernel, ...] = ()
    """The convolutions and scans that the model calls. `batching` is exact once they are replaced by ours."""
    logits: LogitTransform | None = LogitTransform()
    """None: the loss must come from the model's own logits."""
    routing: Routing | None = None
    uncalled: tuple[str, ...] = ()
    """Patterns of modules whose forward never runs, so that hooks and adapters on them do nothing."""
    skips_weights: bool = False
    """Some weight outside the towers can be left without a gradient."""
    flows: tuple[Flow, ...] = ()
    sequence: SequenceProbe | None = None
    """None here and in the next two: an earlier release took this probe."""
    context: ContextProbe | None = None
    pipeline: PipelineProbe | None = None
    reserved_positions: int | None = None
    """With a fixed table of positions, the rows that tokens cannot use. None: there is no such table."""
    fused_qkv: RowOrder | None = None
    """A fused projection's rows: all queries, keys and values in turn, or that for each key/value head."""


class FailedProbe(Frozen):
    kind: Literal["failed"] = "failed"
    version: Literal[1] = 1
    reason: str
