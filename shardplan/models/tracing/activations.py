"""Records the activations of the full-size model: one block of each kind, through the training loop's own code."""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from shardplan.compiler.parallel.patterns import Names
from shardplan.compiler.passes.kernels import ANY_GPU, expert_matmul
from shardplan.data.examples import Example
from shardplan.models.tracing.costly import recording_costly
from shardplan.models.tracing.cuda_kernels import cuda_kernels
from shardplan.models.tracing.fake_tensors import dry_run
from shardplan.models.tracing.fla_kernels import fla_kernels
from shardplan.models.tracing.live_bytes import LiveBytes, tensors_in
from shardplan.models.tracing.sections import Sections
from shardplan.models.tracing.sequence import mark_shares
from shardplan.models.tracing.timeline import SplitPoints, Timeline
from shardplan.runtime.compat.torch import buffer_table, parameter_table
from shardplan.runtime.grouped_experts import group_experts
from shardplan.runtime.tensors import TORCH_DTYPES
from shardplan.schemas.graph import ModelGraph
from shardplan.schemas.graph.activations import Activations, ModelTrace
from shardplan.schemas.graph.modules import Experts, Linear, Role
from shardplan.schemas.graph.probe import LogitTransform, Probe
from shardplan.schemas.names import enclosing, leaf_of, parent_of
from shardplan.schemas.plan.forward import ChunkedLoss, Forward
from shardplan.schemas.precision import DType
from shardplan.training.kernels.cross_entropy import ChunkedHead
from shardplan.training.objectives.sft import SftObjective

_PRIMES = (3, 5, 7, 11, 13, 17, 19, 23, 29, 31)
# Recurrent layers pad their input to whole chunks.
_USUAL_CHUNK, _LARGEST_CHUNK, _SCANNED_STEP = 64, 512, 7


def _length(model: PreTrainedModel, graph: ModelGraph) -> int:
    """A sequence length that divides no width of the model, so that a tensor's token dims can be recognised."""
    settings = {key: value for key, value in model.config.get_text_config().to_dict().items() if type(value) is int}
    chunks = [value for key, value in settings.items() if "chunk" in key and value <= _LARGEST_CHUNK]
    # A state that is not chunked is scanned token by token, which is slow to trace.
    is_scanned = not chunks and any(key.endswith(("state_size", "d_state")) for key in settings)
    step = _SCANNED_STEP if is_scanned else max([_USUAL_CHUNK, *chunks])
    has_table = isinstance(graph.probe, Probe) and graph.probe.reserved_positions is not None
    limit = (graph.max_positions if has_table else None) or 2**31
    widths = {size for parameter in graph.parameters for size in parameter.shape}
    lengths = (length for length in (*(step * prime for prime in _PRIMES), *_PRIMES[::-1]) if length < limit)
    return next(each for each in lengths if each not in settings.values() and all(width % each for width in widths))


def _split_points(graph: ModelGraph) -> SplitPoints:
    """Where tensor parallelism would split activations: by the model's declared plan, or else by the layers' roles."""
    linears = {module.name: module for module in graph.modules if isinstance(module, Linear)}
    declared = Names(linears).assign(graph.declared.tensor)
    paired = {parent_of(name) for name, style in declared.items() if style.endswith("colwise")}
    colwise, rowwise = {}, {}
    for name, layer in linears.items():
        parent = parent_of(name)
        is_colwise = declared.get(name, "").endswith("colwise") if parent in paired else layer.role is not None
        if layer.role in (Role.ATTENTION_DENSE, Role.MLP_FC2):
            rowwise[name] = parent
        elif is_colwise:
            colwise[name] = parent
    experts = frozenset(module.name for module in graph.modules if isinstance(module, Experts))
    return SplitPoints(colwise, rowwise, frozenset(linears), experts)


def _layer_type(model: PreTrainedModel, block: str) -> str | None:
    types = getattr(model.config.get_text_config(), "layer_types", None)
    number = leaf_of(block)
    return types[int(number)] if types and number.isdigit() else None


def _window(model: PreTrainedModel, block: str) -> int | None:
    layer_type = _layer_type(model, block)
    slides = layer_type is None or "sliding" in layer_type
    return getattr(model.config.get_text_config(), "sliding_window", None) if slides else None


def _kind(model: PreTrainedModel, block: str) -> object:
    """Equal for blocks that have the same activations."""
    module = model.get_submodule(block)
    shapes = tuple((name, each.shape) for name, each in module.named_parameters())
    return type(module), shapes, _layer_type(model, block)


def _fill_with_fakes(modules: Mapping[str, nn.Module], graph: ModelGraph, precision: DType, trained: bool) -> None:
    in_fp32 = {name for each in graph.parameters if each.keep_fp32 for name in (each.name, *each.aliases)}
    for path, module in modules.items():
        for name, weight in list(module.named_parameters(recurse=False)):
            dtype = torch.float32 if f"{path}.{name}" in in_fp32 else TORCH_DTYPES[precision]
            # The embedding always asks for gradients, so that they flow through frozen blocks.
            is_trained = trained or path == graph.embedding
            parameter_table(module)[name] = nn.Parameter(torch.empty(weight.shape, dtype=dtype), is_trained)
        for name, buffer in list(module.named_buffers(recurse=False)):
            buffer_table(module)[name] = torch.zeros(buffer.shape, dtype=buffer.dtype)


def _skip_blocks(model: PreTrainedModel, traced: Sequence[str], skipped: Sequence[str], undo: ExitStack) -> None:
    """Makes each skipped block return its input, in a tuple if that is what a traced block returns."""
    extra_outputs: int | None = None

    def note_form(_: nn.Module, inputs: object, output: object) -> None:
        nonlocal extra_outputs
        extra_outputs = len(output) - 1 if isinstance(output, tuple) else None

    def pass_through(*args: Any, **kwargs: Any) -> object:
        hidden = tensors_in((args, kwargs))[0]
        return hidden if extra_outputs is None else (hidden, *[None] * extra_outputs)

    undo.enter_context(model.get_submodule(traced[0]).register_forward_hook(note_form))
    for block in map(model.get_submodule, skipped):
        block.forward = pass_through
        undo.callback(delattr, block, "forward")


@cache
def _logit_bytes(transform: LogitTransform, precision: DType) -> float:
    """The chunked loss's peak memory for each logit of a chunk, measured on a small head."""
    rows, vocabulary = 64, 2048
    dtype = TORCH_DTYPES[precision]
    head = nn.Linear(1, vocabulary, bias=False, dtype=dtype)
    hidden, targets = torch.zeros(2 * rows, 1, dtype=dtype), torch.zeros(2 * rows, dtype=torch.long)
    with LiveBytes() as counted:
        settings = ChunkedLoss(head="", transform=transform, chunk_tokens=rows)
        ChunkedHead.of(head, settings).cross_entropy(hidden.requires_grad_(), targets).backward()
    return round(counted.peak / (rows * vocabulary), 1)


def _trace(
    model: PreTrainedModel, graph: ModelGraph, blocks: Sequence[str], precision: DType, forward: Forward, trained: bool
) -> ModelTrace:
    skipped = [block for block in graph.blocks if block not in blocks]
    unused = {*skipped, *graph.towers}
    modules = {name: module for name, module in model.named_modules() if not enclosing(name, unused)}
    split_points = _split_points(graph)
    tokens = _length(model, graph)
    with fla_kernels() as hybrid_shapes:
        objective = SftObjective(model, forward)
    batch = objective.collate([Example([0] * tokens, [0] * tokens)], torch.device("cpu"))
    with dry_run(), ExitStack() as undo:
        if gc.isenabled():  # or the graph would depend on when a cycle happens to be collected
            gc.disable()
            undo.callback(gc.enable)
        if forward.attention in ("varlen", "flex", "efficient"):
            undo.enter_context(cuda_kernels(ANY_GPU))
        _fill_with_fakes(modules, graph, precision, trained)
        _skip_blocks(model, blocks, skipped, undo)
        weights: list[torch.Tensor] = [each for module in modules.values() for each in module.parameters(recurse=False)]
        timeline = Timeline(weights, split_points, tokens, graph.head, graph.vocab_size)
        for name, module in modules.items():
            for hook in timeline.watch(name, module):
                undo.enter_context(hook)
        with timeline, recording_costly(model, graph, blocks, timeline) as costly, objective(batch) as losses:
            timeline.start_backward()
            losses.summed.backward()
        mark_shares(timeline, graph, blocks)
        sections = Sections(timeline, blocks, split_points, costly)
        stem, *traced, tail = map(sections.trace, range(len(blocks) + 2))
    transform = forward.loss.transform if isinstance(forward.loss, ChunkedLoss) else LogitTransform()
    return ModelTrace(
        precision=precision,
        attention=forward.attention,
        hybrid=forward.hybrid,
        hybrid_shapes=tuple(dict.fromkeys(hybrid_shapes)),
        trained=trained,
        stream=sections.stream,
        stem=stem,
        blocks=tuple(traced),
        tail=tail,
        logit_bytes=_logit_bytes(transform, precision),
    )


def _record(
    model: PreTrainedModel, graph: ModelGraph, ways: Sequence[tuple[DType, Forward]], kind_of: Callable[[str], object]
) -> Activations:
    first: dict[object, str] = {}
    alike = [first.setdefault(kind_of(block), block) for block in graph.blocks]
    blocks = list(first.values())
    tokens = _length(model, graph)
    return Activations(
        tokens=tokens,
        kinds=tuple(map(blocks.index, alike)),
        windows=tuple(_window(model, block) or None for block in blocks),
        buffer_bytes=sum(buffer.nbytes for buffer in model.buffers()),
        traces=tuple(_trace(model, graph, blocks, *way, trained) for way in ways for trained in (True, False)),
    )


def _groupings(model: PreTrainedModel) -> Iterator[Callable[[str], object]]:
    yield partial(_kind, model)
    yield str  # a block may need what a skipped one computes, so then all of them run


def record_activations(
    model: PreTrainedModel, graph: ModelGraph, ways: Sequence[tuple[DType, Forward]]
) -> Activations | None:
    """None if the model does not run on fake tensors. The model is left with fake weights."""
    group_experts(model, graph.standard_experts, expert_matmul(graph, "bf16"))
    if not graph.blocks:
        return None
    for kind_of in _groupings(model):
        try:
            with torch.enable_grad():
                return _record(model.train(), graph, ways, kind_of)
        except Exception:  # a model's own code may raise anything
            continue
    return None
