"""Finds out, by running a miniature of the model, which fast paths leave its results unchanged."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

from shardplan.models.inspection.context import probe_context
from shardplan.models.inspection.flows import trace_flows
from shardplan.models.inspection.fused_rows import fused_qkv_order
from shardplan.models.inspection.miniature import build_miniature
from shardplan.models.inspection.pipeline import probe_pipeline
from shardplan.models.inspection.roles import experts_per_token
from shardplan.models.inspection.sequence import probe_sequence
from shardplan.models.inspection.shrink import POSITIONS, TOKENS, Size
from shardplan.models.inspection.structure import max_positions
from shardplan.runtime.compat.hybrid_layers import KernelSlot, kernel_slots, slots_filled
from shardplan.runtime.compat.transformers import swap_attention
from shardplan.runtime.parallel.context import ContextGroup
from shardplan.schemas.diagnostic import in_brief
from shardplan.schemas.graph import ModelGraph
from shardplan.schemas.graph.hybrid import HybridImplementation, HybridKernel
from shardplan.schemas.graph.probe import (
    AttentionKernel,
    AttentionTerm,
    Batching,
    FailedProbe,
    LogitTransform,
    Probe,
    Routing,
)
from shardplan.schemas.names import enclosing, generalize
from shardplan.schemas.plan.forward import ChunkedLoss, Forward, ModelLoss
from shardplan.training.kernels.attention_formula import TERMS_BY_ARGUMENT, AttentionTerms, attention_formula
from shardplan.training.kernels.cross_entropy import transform_logits
from shardplan.training.kernels.example_attention import eager
from shardplan.training.kernels.hybrid import carries_state

# Some are longer than the miniature's attention windows, and together they exceed its position limit.
_LENGTHS = (19, 5, 13)
_TOLERANCE = 1e-4
_PLAIN_ATTENTION_OPTIONS = {"dropout", "scaling", "sliding_window", "position_ids"}

Rows = Sequence[Sequence[int]]


@dataclass(frozen=True)
class FastPaths:
    """The training loop's own code, handed in so that the probe tests what will run."""

    backward: Callable[[PreTrainedModel, Forward, Rows, ContextGroup | None], object]
    """Takes the gradients of the rows' summed loss."""
    router_loss: Callable[[Sequence[torch.Tensor], int], torch.Tensor]


def _logits(model: PreTrainedModel, row: Sequence[int]) -> torch.Tensor:
    logits: torch.Tensor = model(input_ids=torch.tensor([row]), use_cache=False).logits[0]
    return logits


def _take_gradients(model: nn.Module) -> torch.Tensor:
    parts = [torch.zeros(each.numel()) if each.grad is None else each.grad.flatten() for each in model.parameters()]
    model.zero_grad()
    return torch.cat(parts)


def _agree(found: torch.Tensor, expected: torch.Tensor) -> bool:
    return bool((found - expected).norm() <= _TOLERANCE * expected.norm())


def _plain_pass(model: PreTrainedModel, rows: Rows) -> tuple[torch.Tensor, tuple[str, ...]]:
    """The gradients from one example at a time, and the modules with weights that it never called."""
    called: set[nn.Module] = set()
    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda module, _: called.add(module)))
        for row in rows:
            cross_entropy(_logits(model, row)[:-1], torch.tensor(row[1:]), reduction="sum").backward()
    weighted = {
        name: module
        for name, module in model.named_modules()
        if next(module.parameters(), None) is not None and type(module).forward is not nn.Module.forward
    }
    used = {generalize(name) for name, module in weighted.items() if module in called}
    return _take_gradients(model), tuple(sorted(set(map(generalize, weighted)) - used))


def _skips_weights(model: PreTrainedModel, towers: Sequence[str]) -> bool:
    """Whether some trained weight gets no gradient from a very short example, which uses the fewest weights."""
    model.zero_grad()
    _logits(model, TOKENS[:2]).sum().backward()
    trained = ((name, each) for name, each in model.named_parameters() if each.requires_grad)
    return any(each.grad is None and enclosing(name, towers) is None for name, each in trained)


@torch.no_grad()
def _is_causal(model: PreTrainedModel, row: Sequence[int]) -> bool:
    half = len(row) // 2
    other_ending = [*row[:half], *reversed(row[half + 1 :]), row[0]]
    return _agree(_logits(model, other_ending)[:half], _logits(model, row)[:half])


@torch.no_grad()
def _logit_transform(model: PreTrainedModel, head: str | None, row: Sequence[int]) -> LogitTransform | None:
    """Finds the model's logit scale and cap, by making its head output a tiny and a huge value."""
    if head is None or type(model.get_submodule(head)).forward is not nn.Linear.forward:
        return None
    tiny, huge = 2.0**-14, 2.0**40
    between = (-40.0, -3.0, 0.5, 8.0, 100.0)
    values = (tiny, huge, *between)
    replace_output = model.get_submodule(head).register_forward_hook(lambda *_: torch.tensor([[values]]))
    with replace_output, suppress(Exception):
        ((from_tiny, from_huge, *from_between),) = _logits(model, row).tolist()
        scale = float(f"{from_tiny / tiny:.7g}")
        is_capped = from_huge < scale * huge / 2
        transform = LogitTransform(scale=scale, cap=float(f"{from_huge:.7g}") if is_capped else None)
        # A hard clamp, for one, would agree at both ends.
        if torch.allclose(torch.tensor(from_between), transform_logits(torch.tensor(between), transform), rtol=1e-5):
            return transform
    return None


@dataclass
class _AttentionFeatures:
    """Of the layers that call transformers' interface for attention functions."""

    is_called: bool = False
    extras: set[str] = field(default_factory=set)
    """The arguments that SDPA lacks."""
    narrow_values: bool = False
    follows_formula: bool = True
    """With those arguments, the model's own formula is the one that our kernels compute."""

    @property
    def terms(self) -> tuple[AttentionTerm, ...]:
        if not (self.follows_formula and self.extras <= TERMS_BY_ARGUMENT.keys()):
            return ()
        return tuple(TERMS_BY_ARGUMENT[name] for name in sorted(self.extras))


def _follows_formula(module: nn.Module, inputs: Sequence[torch.Tensor], options: dict[str, Any]) -> bool:
    query, key, value = inputs
    terms = AttentionTerms.of(query, options)
    # A wide cap changes a miniature's results too little to see, so the scores are also made to reach it.
    queries = (query, query * (terms.soft_cap or 1) / terms.scale)
    with suppress(Exception):
        return all(
            _agree(attention_formula(each, key, value, terms), eager(module, each, key, value, **options))
            for each in queries
        )
    return False


@torch.no_grad()
def _attention_features(model: PreTrainedModel, row: Sequence[int]) -> _AttentionFeatures:
    found = _AttentionFeatures()

    def spy(
        module: nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *mask: object, **options: Any
    ) -> Any:
        options.pop("attention_mask", None)
        given = {name for name, each in options.items() if isinstance(each, torch.Tensor | float)}
        found.is_called = True
        found.extras |= given - _PLAIN_ATTENTION_OPTIONS
        found.narrow_values |= key.shape[-1] != value.shape[-1]
        found.follows_formula &= _follows_formula(module, (query, key, value), options)
        return value.new_zeros(query.shape[0], query.shape[2], query.shape[1], value.shape[-1]), None

    AttentionInterface.register("shardplan_spy", spy)
    previous = swap_attention(model, "shardplan_spy")
    with suppress(Exception):
        _logits(model, row)
    swap_attention(model, previous)
    return found


@torch.no_grad()
def _hybrid_kernels(model: PreTrainedModel, row: Sequence[int]) -> tuple[HybridKernel, ...]:
    """The convolutions and scans that the model calls. None at all, if one of them cannot be replaced."""
    called: dict[HybridKernel | None, None] = {}

    def spy(slot: KernelSlot, function: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
        called[None if carries_state(options) else slot.kernel] = None
        return function(*inputs, **options)

    if spies := {slot: partial(spy, slot, slot.function) for slot in kernel_slots(model)}:
        with slots_filled(spies):
            _logits(model, row)
    return () if None in called else tuple(filter(None, called))


@torch.no_grad()
def _reserved_positions(model: PreTrainedModel) -> int | None:
    """How far below its stated position limit the model starts to fail. None if it has no hard limit."""
    if not max_positions(model.config):
        return None
    for length in (POSITIONS + 8, *range(POSITIONS, POSITIONS - 8, -1)):
        with suppress(Exception):
            _logits(model, TOKENS[:length])
            return None if length > POSITIONS else POSITIONS - length
    return None


@torch.no_grad()
def _routing(model: PreTrainedModel, real: PreTrainedConfig, row: Sequence[int], paths: FastPaths) -> Routing | None:
    top_k, real_top_k = (experts_per_token(each.get_text_config()) for each in (model.config, real))
    if top_k and real_top_k:
        with suppress(Exception):
            output = model(input_ids=torch.tensor([row]), use_cache=False, output_router_logits=True)
            if math.isclose(paths.router_loss(output.router_logits, top_k), output.aux_loss, rel_tol=_TOLERANCE):
                return Routing(top_k=real_top_k, coefficient=getattr(real.get_text_config(), "router_aux_loss_coef", 0))
    return None


def _has_attention_dropout(config: PreTrainedConfig) -> bool:
    settings = config.get_text_config().to_dict().items()
    return any(re.search(r"(attention|attn).*drop", key) and value for key, value in settings)


def _ways_to_batch(needs_eager: bool) -> Iterator[tuple[Batching, AttentionKernel]]:
    """Fastest first."""
    for batching in ("packed", "padded", "single"):
        if not needs_eager:
            yield batching, "sdpa"
        yield batching, "eager"


def _probe(model: PreTrainedModel, original: PreTrainedModel, graph: ModelGraph, paths: FastPaths) -> Probe:
    real = original.config
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(TOKENS.start, TOKENS.stop, (length,), generator=generator).tolist() for length in _LENGTHS]
    default_attention = swap_attention(model, "eager")
    if not _is_causal(model, rows[0]):
        return Probe(causal=False)
    expected, uncalled = _plain_pass(model, rows)
    fused_qkv = fused_qkv_order(model, graph, rows[0])
    swap_attention(model, default_attention)
    hybrid_kernels = _hybrid_kernels(model, rows[0])

    def is_exact(
        batching: Batching,
        attention: AttentionKernel,
        loss: ChunkedLoss | ModelLoss,
        context: ContextGroup | None = None,
    ) -> bool:
        model.zero_grad()
        with suppress(Exception):  # a way that the model refuses is not exact
            hybrid: HybridImplementation | None = "reference" if hybrid_kernels else None
            paths.backward(
                model, Forward(batching=batching, attention=attention, hybrid=hybrid, loss=loss), rows, context
            )
            return _agree(_take_gradients(model), expected)
        return False

    features = _attention_features(model, rows[0])
    ways = (way for way in _ways_to_batch(bool(features.extras)) if is_exact(*way, ModelLoss()))
    if (way := next(ways, None)) is None:
        raise ValueError("its gradients differ between two runs on the same examples")
    batching, attention = way
    transform = _logit_transform(model, graph.head, rows[0])
    if transform:
        chunked_loss = ChunkedLoss(head=graph.head or "", transform=transform, chunk_tokens=16)
        if not is_exact(batching, attention, chunked_loss):
            transform = None
    is_eager = attention == "eager" or (batching != "packed" and default_attention == "eager")
    may_replace = features.is_called and batching != "packed" and not is_eager
    routing = _routing(model, real, rows[0], paths)
    has_own_formula = bool(features.extras) and not features.terms
    return Probe(
        batching=batching,
        eager_attention=is_eager,
        attention_terms=features.terms,
        flash_attention=features.is_called and not _has_attention_dropout(real),
        narrow_values=features.narrow_values,
        replaceable_attention=may_replace and is_exact(batching, "efficient", ModelLoss()),
        hybrid_kernels=hybrid_kernels,
        logits=transform,
        routing=routing,
        uncalled=uncalled,
        skips_weights=_skips_weights(model, graph.towers),
        fused_qkv=fused_qkv,
        flows=trace_flows(model, rows[0]),
        sequence=probe_sequence(model, original, graph, uncalled, rows[1]),
        context=probe_context(batching, has_own_formula, partial(is_exact, batching, attention, ModelLoss())),
        pipeline=probe_pipeline(model, graph, uncalled, rows[1], has_router_loss=routing is not None),
        reserved_positions=_reserved_positions(model),
    )


def take_probe(original: PreTrainedModel, graph: ModelGraph, paths: FastPaths) -> Probe | FailedProbe:
    try:
        with torch.enable_grad():
            return _probe(build_miniature(original, Size(layers=None)), original, graph, paths)
    except Exception as error:  # a model's own code may raise anything
        return FailedProbe(reason=in_brief(error) or type(error).__name__)
