"""Scales a stage's trace to the plan's micro-batch, mesh and adapters."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple, assert_never

from shardplan.compiler.job import Job, MicroBatches
from shardplan.compiler.memory.footprint import STEM, TAIL, Footprint, Stage
from shardplan.compiler.memory.sizes import FP32
from shardplan.schemas.graph import ModelGraph
from shardplan.schemas.graph.activations import Activations, ModelTrace, Moment, StageTrace, Term, Usage
from shardplan.schemas.graph.modules import Experts, Linear
from shardplan.schemas.names import enclosing
from shardplan.schemas.plan.forward import ChunkedLoss, ModelLoss
from shardplan.schemas.precision import DTYPE_BYTES, DType

# The log-probabilities, their gradient and that of the logits, all in fp32.
_WHOLE_LOGIT_BYTES = 3 * FP32
_NORM_COPIES = 4
# For the guess: besides each linear layer's input and output, a block keeps the results of norms and activations.
_SAVED_PER_LINEAR = 1.5


class Level(NamedTuple):
    activations: int
    gradients: int = 0
    """Of weights, before their reduction."""


@dataclass(frozen=True)
class StageBytes:
    saved: int
    forward: Level
    """The peak of the forward pass."""
    backward: tuple[Level, ...]
    """Up to where the experts' gradients are reduced."""
    after_experts: tuple[Level, ...]
    stream: int
    unsaved_input: int
    """What checkpointing holds on top of the rest while the stage is recomputed."""


def _guessed(graph: ModelGraph, precision: DType) -> Activations:
    """For a model that does not run on fake tensors: every block is taken to be as wide as the widest."""
    blocks, width = set(graph.blocks), DTYPE_BYTES[precision]
    experts = {module.name: module.per_token for module in graph.modules if isinstance(module, Experts)}
    linears = [module for module in graph.modules if isinstance(module, Linear) and module.name != graph.head]
    values: Counter[str | None] = Counter()
    for layer in linears:
        values[enclosing(layer.name, blocks)] += layer.inputs + layer.outputs
    for parameter in graph.parameters:
        if len(parameter.shape) == 3 and (owner := enclosing(parameter.name, experts)):
            values[enclosing(owner, blocks)] += sum(parameter.shape[1:]) * experts[owner]

    def stage(count: int) -> StageTrace:
        saved, peak = ((Term("", int(count * width * _SAVED_PER_LINEAR * factor)),) for factor in (1, 1.3))
        return StageTrace(saved=saved, forward=(peak,), backward=(Moment(peak, 0, False),))

    hidden = min((layer.inputs for layer in linears), default=0)
    trace = ModelTrace(
        precision=precision,
        in_strips=False,
        trained=False,
        stream=hidden * width,
        stem=stage(values.pop(None, 0)),
        blocks=(stage(max(values.values(), default=0)),),
        tail=stage(3 * hidden),
        logit_bytes=_WHOLE_LOGIT_BYTES,
    )
    return Activations(tokens=1, kinds=(0,) * len(blocks), windows=(None,), traces=(trace,))


def activations_of(job: Job) -> Activations:
    return job.placing.graph.activations or _guessed(job.placing.graph, job.dtypes.compute)


def trace_of(job: Job, activations: Activations, trained: bool) -> ModelTrace:
    return max(
        activations.traces,
        key=lambda each: (
            each.precision == job.dtypes.compute,
            each.in_strips == (job.forward.attention == "strips"),
            each.trained == trained,
        ),
    )


def _logit_bytes(job: Job, footprint: Footprint, trace: ModelTrace, tokens: int) -> int:
    loss = job.forward.loss
    match loss:
        case ChunkedLoss():
            return int(footprint.logits_width * min(tokens, loss.chunk_tokens) * trace.logit_bytes)
        case ModelLoss():
            return tokens * job.placing.graph.vocab_size * _WHOLE_LOGIT_BYTES
        case None:
            return 0
        case _:
            assert_never(loss)


def _window_masks(job: Job, window: int | None, batches: MicroBatches) -> int:
    """Past its window, SDPA keeps a mask for each example."""
    if window is None or job.forward.attention != "sdpa" or batches.length <= window:
        return 0
    return batches.tokens * batches.length * DTYPE_BYTES[job.dtypes.compute]


def _frontier(levels: list[Level]) -> tuple[Level, ...]:
    """The fullest level, and the one with most activations, which is fuller if gradients add up in place."""
    return tuple({max(levels, key=sum), max(levels)}) if levels else ()


def stage_bytes(
    job: Job, footprint: Footprint, activations: Activations, stage: Stage, batches: MicroBatches
) -> StageBytes:
    model = trace_of(job, activations, stage.is_trained)
    trace = (
        model.blocks[stage.kind] if isinstance(stage.kind, int) else {STEM: model.stem, TAIL: model.tail}[stage.kind]
    )
    scale, stretch = batches.tokens / activations.tokens, batches.length / activations.tokens
    scratch_scale = stretch * (stretch if job.forward.batching == "packed" else scale)
    divisors = {part: (of_tokens, of_weights) for part, of_tokens, of_weights in stage.divisors}
    paddings = dict(stage.paddings)
    experts = {stage.experts} if stage.experts else set()
    stream = int(model.stream * scale)
    masks = _window_masks(job, activations.windows[stage.kind], batches) if isinstance(stage.kind, int) else 0

    def size(usage: Usage) -> int:
        parts = (
            (each.linear * scale + each.scores * scale * stretch + each.scratch * scratch_scale)
            / divisors.get(each.part, (1, 1))[0]
            + each.linear * paddings.get(each.part, 0) / activations.tokens
            for each in usage
        )
        return int(sum(parts)) + masks

    order = {layer: index for index, layer in enumerate(trace.layers)}
    readers = {order[need.layer] for need in stage.adapters if need.keeps_input and need.layer in order}
    own = [(need, int(need.per_token * (batches.tokens + paddings.get(need.layer, 0)))) for need in stage.adapters]
    in_experts = sum(extra for need, extra in own if need.is_in_experts)
    kept = [(order.get(need.layer, 0), extra) for need, extra in own if not need.is_in_experts]
    for shared in (each for each in trace.inputs if readers.intersection(each.layers)):
        kept.append((min(readers.intersection(shared.layers)), size((shared.size,)) - masks))
    kept.append((0, stage.casts))
    all_kept = sum(extra for _, extra in kept) + in_experts
    scratch = max((need.scratch for need in stage.adapters), default=0)

    def level(moment: Moment, reduced: set[str]) -> Level:
        alive = sum(extra for layer, extra in kept if layer < max(moment.pending, 1))
        alive += scratch + in_experts * (not moment.past_experts)
        gradients = stage.gradients - (stage.experts_unit.gradients if reduced and stage.experts_unit else 0)
        if model.trained and isinstance(stage.kind, int):
            terms = (each for each in moment.usage if each.part not in reduced)
            gradients = sum(each.gradients // divisors.get(each.part, (1, 1))[1] for each in terms)
        return Level(size(moment.usage) + alive, gradients)

    # The copies that leave for other ranks' experts, and those that come back.
    in_flight = 2 * stage.work.dispatched * stream // footprint.mesh.tensor
    forward = Level(max(map(size, trace.forward), default=0) + all_kept + in_flight + scratch)
    backward = [level(each, set()) for each in trace.backward if not (each.past_experts and experts)]
    if stage.kind == TAIL:
        logits = _logit_bytes(job, footprint, model, batches.tokens)
        # With no logits at all, the peak is among the final norm's copies in fp32.
        logits = logits or _NORM_COPIES * stream
        forward = Level(forward.activations + logits, stage.gradients * isinstance(job.forward.loss, ChunkedLoss))
    first = min((order.get(need.layer, -1) for need in stage.adapters), default=-1)
    unneeded = size(trace.saved_before[first]) - masks if stage.ends_backward and first >= 0 else 0
    return StageBytes(
        saved=size(trace.saved) + all_kept - unneeded,
        forward=forward,
        backward=_frontier(backward) or (Level(stream, stage.gradients),),
        after_experts=tuple(level(each, experts) for each in trace.backward if each.past_experts and experts),
        stream=stream,
        unsaved_input=0 if trace.keeps_input else stream,
    )
