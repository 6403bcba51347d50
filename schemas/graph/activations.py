"""What a trace of the full-size model on fake tensors showed about memory. It does not depend on any spec."""

from typing import NamedTuple

from shardplan.schemas.base import Frozen
from shardplan.schemas.graph.hybrid import HybridImplementation, HybridShape
from shardplan.schemas.graph.probe import AttentionKernel
from shardplan.schemas.precision import DType

ON_SHARES = "<sequence>"
"""The part of a block that sequence parallelism divides: its norms and residuals."""


class Term(NamedTuple):
    """Bytes at the traced length, grouped by how they scale with the micro-batch."""

    part: str
    """The module, relative to its block, whose tensor or expert parallelism divides these bytes. Empty: none."""
    linear: int
    """Grows with the tokens."""
    scores: int = 0
    """Grows with the tokens times the length of an example."""
    scratch: int = 0
    """Like scores, but freed before the next packed example."""
    gradients: int = 0
    """Weight gradients, which do not grow."""


Usage = tuple[Term, ...]


class Moment(NamedTuple):
    """A local peak of the backward pass."""

    usage: Usage
    pending: int
    """How many of the section's linear layers the backward pass has yet to leave."""
    past_experts: bool


class LayerInput(NamedTuple):
    """An input that is saved for the backward pass only if one of the layers that read it is trained or adapted."""

    layers: tuple[int, ...]
    size: Term


class SectionTrace(Frozen):
    """The trace of one kind of block, of the stem (before the blocks) or of the tail (after them)."""

    saved: Usage
    """Kept from the forward pass for the backward pass."""
    forward: tuple[Usage, ...]
    """The local peaks of the forward pass. In the tail these are the loss's peaks, without its logits."""
    backward: tuple[Moment, ...]
    keeps_input: bool = False
    """Whether `saved` includes the section's input."""
    layers: tuple[str, ...] = ()
    """Linear layers in the order of their calls, named relative to the block."""
    saved_before: tuple[Usage, ...] = ()
    """For each layer, what is not saved if the backward pass ends there."""
    inputs: tuple[LayerInput, ...] = ()
    costly: Usage | None = None
    """What selective checkpointing keeps of a block, besides its input. None: it was not traced."""
    last_product: Usage = ()
    """It also keeps this, if an adapter on the layer that made it has the recomputation go on past that."""


class ModelTrace(Frozen):
    precision: DType
    attention: AttentionKernel
    hybrid: HybridImplementation | None = None
    hybrid_shapes: tuple[HybridShape, ...] = ()
    """Of the calls to fla."""
    trained: bool
    """False: gradients flow through the weights, but none is taken for them."""
    stream: int
    """The bytes of the hidden state that one block passes to the next."""
    stem: SectionTrace
    blocks: tuple[SectionTrace, ...]
    """One for each kind."""
    tail: SectionTrace
    logit_bytes: float
    """The chunked loss's peak for each logit of a chunk."""


class Activations(Frozen):
    tokens: int
    """The traced length."""
    kinds: tuple[int, ...]
    """The kind of each block of the graph."""
    windows: tuple[int | None, ...]
    """For each kind, its sliding window. Older lock files have only those that the traced length did not reach."""
    buffer_bytes: int = 0
    """The model's buffers, which are replicated on every rank."""
    traces: tuple[ModelTrace, ...]
