"""Scales a section's traced activations to the plan's micro-batch, mesh and adapters."""

from dataclasses import dataclass
from typing import NamedTuple, assert_never

from shardplan.compiler.job import Job, MicroBatches
from shardplan.compiler.memory.activations import UNCHUNKED_LOGIT_BYTES, trace_of
from shardplan.compiler.memory.footprint import Footprint
from shardplan.compiler.memory.sections import STEM, TAIL, Divisors, Section
from shardplan.compiler.passes.kernels import probe_of
from shardplan.schemas.graph.activations import Activations, ModelTrace, Moment, SectionTrace, Usage
from shardplan.schemas.plan.context import TokenSplit
from shardplan.schemas.plan.forward import ChunkedLoss, ModelLoss
from shardplan.schemas.precision import DTYPE_BYTES

# The final norm's fp32 copies of its input, in hidden states.
_NORM_COPIES = 4
_UNSPLIT = Divisors()
# The output of these kernels is the tensor that the next projection saves. That of the others is copied first.
_SHARING_OUTPUT = ("varlen", "flex")


class LocalPeak(NamedTuple):
    """The bytes that one section has allocated at a peak within its forward or backward pass."""

    activations: int
    gradients: int = 0
    """Weight gradients, before their reduction."""


@dataclass(frozen=True)
class SectionBytes:
    saved: int
    """Saved for the backward pass, without activation checkpointing."""
    forward: LocalPeak
    backward: tuple[LocalPeak, ...]
    """The peaks before the experts' gradients are reduced."""
    after_experts: tuple[LocalPeak, ...]
    hidden_state: int
    whole_state: int
    """The hidden state without a sequence split, as a pipeline's stages pass it on."""
    unsaved_input: int
    """The section's input, if `saved` lacks it. Activation checkpointing keeps it while the section is recomputed."""
    costly: int | None
    """What selective checkpointing keeps besides the input. None: it was not traced."""
    recomputation: int
    """The peak of the forward pass when it is run again, up to the last tensor that it saves."""


def _section_trace(model: ModelTrace, section: Section) -> SectionTrace:
    if isinstance(section.kind, int):
        return model.blocks[section.kind]
    return model.stem if section.kind == STEM else model.tail


def _logit_bytes(job: Job, footprint: Footprint, trace: ModelTrace, tokens: int) -> int:
    loss = job.forward.loss
    match loss:
        case ChunkedLoss():
            return int(footprint.logits_width * min(tokens, loss.chunk_tokens) * trace.logit_bytes)
        case ModelLoss():
            return tokens * job.placing.graph.vocab_size * UNCHUNKED_LOGIT_BYTES
        case None:
            return 0
        case _:
            assert_never(loss)


def _window_masks(job: Job, window: int, batches: MicroBatches) -> int:
    """SDPA keeps a mask for each example that is longer than the sliding window."""
    if job.forward.attention not in ("sdpa", "efficient") or batches.length <= window:
        return 0
    return batches.tokens * batches.length * DTYPE_BYTES[job.dtypes.compute]


def _untraced_attention(job: Job, model: ModelTrace, section: Section, tokens: int) -> int:
    """What `efficient` keeps beyond the kernel that was traced: repeated keys and values, and each example's output."""
    if job.forward.attention != "efficient" or model.attention == "efficient" or not section.is_block:
        return 0
    work = section.work
    outputs = 0 if model.attention == "sdpa" else work.attention_width
    return tokens * (2 * (work.attention_width - work.key_width) + outputs) * DTYPE_BYTES[job.dtypes.compute]


def _exchanged_heads(job: Job, section: Section, tokens: int) -> int:
    """What context parallelism adds: the kernel keeps the heads that it attended with, and so its own output."""
    exchanged = section.exchanged
    outputs = exchanged.output_width if job.forward.attention in _SHARING_OUTPUT else 0
    return tokens * (exchanged.spare_width + outputs) * DTYPE_BYTES[job.dtypes.compute]


def _score_share(job: Job, section: Section, trace: SectionTrace, traced_tokens: int) -> float:
    """Of the traced scores, what context parallelism leaves to a rank. It replaces the model's own formula too."""
    exchanged, traced = section.exchanged, sum(term.scores for term in trace.saved)
    if job.forward.attention != "eager" or not exchanged.heads or not traced:
        return exchanged.head_share
    # The plain formula saves the weights, any capped scores, and a mask of one byte that all heads share.
    tensors = 1 + ("soft_cap" in probe_of(job.placing.graph).attention_terms)
    for_each_pair = exchanged.heads * exchanged.head_share * tensors * DTYPE_BYTES[job.dtypes.compute] + 1
    return for_each_pair * traced_tokens**2 / traced


def _highest(peaks: list[LocalPeak]) -> tuple[LocalPeak, ...]:
    """The peak with most bytes, and that with most activations, which is higher if gradients accumulate in place."""
    return tuple({max(peaks, key=sum), max(peaks)}) if peaks else ()


class _Scaling:
    """Converts the trace's bytes to those of one micro-batch on one rank."""

    def __init__(
        self, job: Job, traced_tokens: int, section: Section, trace: SectionTrace, batches: MicroBatches, tokens: int
    ) -> None:
        """`tokens` is the rank's share of the micro-batch. Attention sees them all, with a share of the heads."""
        self._traced_tokens = traced_tokens
        self.token_ratio = tokens / traced_tokens
        row_ratio, length_ratio = batches.tokens / traced_tokens, batches.length / traced_tokens
        share = _score_share(job, section, trace, traced_tokens)
        self._scores_ratio = row_ratio * length_ratio * share
        # Packed examples attend one at a time, so only one example's scratch is alive.
        is_packed = job.forward.batching == "packed"
        self._scratch_ratio = length_ratio * (length_ratio if is_packed else row_ratio) * share
        self._divisors = dict(section.divisors)
        self.paddings = dict(section.paddings)

    def activations(self, usage: Usage) -> int:
        sizes = []
        for term in usage:
            linear = term.linear * self.token_ratio
            scores = term.scores * self._scores_ratio
            scratch = term.scratch * self._scratch_ratio
            padding = term.linear * self.paddings.get(term.part, 0) / self._traced_tokens
            sizes.append((linear + scores + scratch) / self._divisors.get(term.part, _UNSPLIT).activations + padding)
        return int(sum(sizes))

    def gradients(self, usage: Usage, except_part: str | None) -> int:
        return sum(
            term.gradients // self._divisors.get(term.part, _UNSPLIT).gradients
            for term in usage
            if term.part != except_part
        )


class _ExtraBytes(NamedTuple):
    """What adapters and weight casts add to a section's trace."""

    by_layer: list[tuple[int, int]]
    """A linear layer's index in the section, and bytes that are saved until the backward pass leaves that layer."""
    in_experts: int
    scratch: int

    @property
    def saved(self) -> int:
        return sum(size for _, size in self.by_layer) + self.in_experts

    def alive_at(self, moment: Moment) -> int:
        pending_layers = max(moment.pending, 1)
        saved = sum(size for layer, size in self.by_layer if layer < pending_layers)
        return saved + self.scratch + (0 if moment.past_experts else self.in_experts)


def _extra_bytes(
    section: Section, trace: SectionTrace, order: dict[str, int], scaling: _Scaling, tokens: int
) -> _ExtraBytes:
    by_layer = [(0, section.casts)]
    in_experts = 0
    for need in section.adapters:
        size = int(need.per_token * (tokens + scaling.paddings.get(need.layer, 0)))
        if need.is_in_experts:
            in_experts += size
        else:
            by_layer.append((order.get(need.layer, 0), size))
    keeping_input = {order[need.layer] for need in section.adapters if need.keeps_input and need.layer in order}
    for shared_input in trace.inputs:
        if readers := keeping_input.intersection(shared_input.layers):
            by_layer.append((min(readers), scaling.activations((shared_input.size,))))
    scratch = max((need.scratch + need.scratch_per_token * tokens for need in section.adapters), default=0)
    return _ExtraBytes(by_layer, in_experts, scratch)


def _unreached(section: Section, trace: SectionTrace) -> Usage:
    """The block's last product, if a recomputation ends before it. An adapter on that layer saves tensors later."""
    last_layers = {term.part for term in trace.last_product} & dict(section.paddings).keys() or trace.layers[-1:]
    is_adapted = any(need.per_token and need.layer in last_layers for need in section.adapters)
    return () if is_adapted else trace.last_product


def _before_backward_ends(section: Section, trace: SectionTrace, order: dict[str, int]) -> Usage:
    """What the trace saves and the section does not, because no gradient flows before its first adapted layer."""
    # Experts come after whatever comes before the first linear layer.
    places = (order.get(need.layer, 0 if need.is_in_experts and order else -1) for need in section.adapters)
    first_adapted = min(places, default=-1)
    return trace.saved_before[first_adapted] if section.ends_backward and first_adapted >= 0 else ()


def section_bytes(
    job: Job, footprint: Footprint, activations: Activations, section: Section, batches: MicroBatches
) -> SectionBytes:
    model = trace_of(job, activations, section.is_trained)
    trace = _section_trace(model, section)
    order = {layer: index for index, layer in enumerate(trace.layers)}
    context = footprint.mesh.context
    tokens = TokenSplit(batches.tokens, context).width if context > 1 else batches.tokens
    scaling = _Scaling(job, activations.tokens, section, trace, batches, tokens)
    extra = _extra_bytes(section, trace, order, scaling, tokens)
    whole_state = int(model.stream * scaling.token_ratio)
    hidden_state = int(whole_state / section.sequence_shards)
    window = activations.windows[section.kind] if isinstance(section.kind, int) else None
    # The trace already has the masks of a window that it reached.
    masks = _window_masks(job, window, batches) if window and window >= activations.tokens else 0
    attention = masks + _untraced_attention(job, model, section, tokens) + _exchanged_heads(job, section, tokens)

    unsaved = scaling.activations(_before_backward_ends(section, trace, order))

    def size(usage: Usage) -> int:
        return max(scaling.activations(usage) + attention - unsaved, 0)

    def backward_peak(moment: Moment, experts_reduced: bool) -> LocalPeak:
        if model.trained and section.is_block:
            gradients = scaling.gradients(moment.usage, except_part=section.experts if experts_reduced else None)
        elif experts_reduced and section.experts_unit:
            gradients = section.gradients - section.experts_unit.gradients
        else:
            gradients = section.gradients
        return LocalPeak(size(moment.usage) + extra.alive_at(moment), gradients)

    backward = []
    after_experts = []
    for moment in trace.backward:
        if moment.past_experts and section.experts:
            after_experts.append(backward_peak(moment, experts_reduced=True))
        else:
            backward.append(backward_peak(moment, experts_reduced=False))

    # The tokens that are sent to other ranks' experts, and those that come back.
    all_to_all = 2 * section.work.dispatched * whole_state // footprint.mesh.tensor
    forward = LocalPeak(max(map(size, trace.forward), default=0) + extra.saved + all_to_all + extra.scratch)
    if section.kind == TAIL:
        # Without logits, the peak is in the final norm.
        logits = _logit_bytes(job, footprint, model, tokens) or _NORM_COPIES * hidden_state
        # The chunked loss computes the head's gradient during the forward pass.
        head_gradients = section.gradients if isinstance(job.forward.loss, ChunkedLoss) else 0
        forward = LocalPeak(forward.activations + logits, head_gradients)

    unreached = _unreached(section, trace)
    costly = None
    if trace.costly is not None:
        costly = scaling.activations(trace.costly if unreached else (*trace.costly, *trace.last_product))
    return SectionBytes(
        saved=size(trace.saved) + extra.saved,
        forward=forward,
        backward=_highest(backward) or (LocalPeak(hidden_state, section.gradients),),
        after_experts=tuple(after_experts),
        hidden_state=hidden_state,
        whole_state=whole_state,
        unsaved_input=0 if trace.keeps_input else hidden_state,
        costly=costly,
        # If it ends inside the experts, no tokens come back.
        recomputation=forward.activations - (all_to_all // 2 if unreached else 0),
    )
