"""Finds out whether a model's blocks can be split along the sequence, by running a miniature that is split so."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from shardplan.models.inspection.flows import nodes_before
from shardplan.models.inspection.roles import is_norm
from shardplan.models.inspection.shrink import NOISE
from shardplan.models.inspection.structure import find_blocks
from shardplan.runtime.parallel.sequence import hidden_input, hidden_output, split_along_sequence
from shardplan.runtime.parallel.token_shares import TokenShares
from shardplan.schemas.graph import ModelGraph
from shardplan.schemas.graph.probe import SequenceProbe
from shardplan.schemas.names import enclosing, generalize
from shardplan.schemas.plan.layout import SequenceSplit, Sublayer

# Noise that is drawn inside a sublayer, or outside the blocks.
_NOISE_ON_ALL_TOKENS = re.compile(
    r"(attention|attn)_(dropout|pdrop|probs_dropout_prob)|(emb|classifier|summary).*|.*(layerdrop|jitter).*"
)
_TOLERANCE = 1e-4
_PADDING = 3


class _UnsplittableError(Exception):
    pass


class _Shuffled(TokenShares):
    """One rank, whose share is all the tokens and some padding, in reverse order."""

    def __init__(self) -> None:
        super().__init__(ranks=1, rank=0, group="")

    def begin(self, whole: torch.Tensor) -> None:
        rows, length, _ = whole.shape
        self.sizes = torch.empty(rows, length, rows * length + _PADDING, 0)

    def all_gather(self, share: torch.Tensor) -> torch.Tensor:
        if not share.isfinite().all():
            raise _UnsplittableError("its norms do not take the zeros that pad a share")
        return share.flip(0)

    def own_part(self, tokens: torch.Tensor) -> torch.Tensor:
        return tokens.flip(0)

    def reduce_scatter(self, tokens: torch.Tensor) -> torch.Tensor:
        return tokens.flip(0)


@dataclass
class _Call:
    """The autograd nodes of a module's hidden states."""

    name: str
    input: object
    output: object = None


def _record_calls(model: PreTrainedModel, names: Sequence[str], ids: torch.Tensor) -> tuple[list[_Call], torch.Tensor]:
    """The modules' calls in the order in which they start, and the logits."""
    calls: list[_Call] = []

    def enter(name: str, _: nn.Module, inputs: tuple[Any, ...], options: dict[str, Any]) -> None:
        calls.append(_Call(name, hidden_input(inputs, options).grad_fn))

    def leave(name: str, _: nn.Module, inputs: object, output: Any) -> None:
        next(call for call in reversed(calls) if call.name == name).output = hidden_output(output).grad_fn

    with ExitStack() as hooks:
        for name in names:
            module = model.get_submodule(name)
            hooks.enter_context(module.register_forward_pre_hook(partial(enter, name), with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(partial(leave, name)))
        logits = model(input_ids=ids, use_cache=False).logits
    return calls, logits


def _sublayers(name: str, module: nn.Module) -> Iterator[str]:
    """The parts of a block that have weights and are not norms, such as its attention and its MLP."""
    for leaf, child in module.named_children():
        if type(child).forward is nn.Module.forward:
            yield from _sublayers(f"{name}.{leaf}", child)
        elif not is_norm(child) and next(child.parameters(), None) is not None:
            yield f"{name}.{leaf}"


def _require_closed(call: _Call, inner: Sequence[_Call], weights: Mapping[torch.Tensor, str], scopes: set[str]) -> None:
    """A gradient that left by another way than the hidden states would lack the other ranks' tokens."""
    stops = {call.input, *(each.output for each in inner)}
    for start in (call.output, *(each.input for each in inner)):
        for node in nodes_before(start, stops):
            weight = weights.get(getattr(node, "variable", None))  # type: ignore[arg-type]
            if weight and enclosing(weight, scopes) != call.name:
                raise _UnsplittableError(f"{generalize(call.name)} reads more than its own input and weights")


def _last_layers(calls: Sequence[_Call], sublayers: set[str]) -> set[str]:
    """The patterns of the linear layers that run once, and whose output is that of their sublayer, in every block."""
    outputs = {(call.name, call.output) for call in calls if call.name in sublayers}
    inner = [(enclosing(call.name, sublayers), call) for call in calls if call.name not in sublayers]
    last = {generalize(call.name) for sublayer, call in inner if (sublayer, call.output) in outputs}
    return last - {generalize(call.name) for sublayer, call in inner if (sublayer, call.output) not in outputs}


def _logits_when_split(
    model: PreTrainedModel, blocks: Sequence[str], sublayers: set[str], last_layers: Sequence[str], ids: torch.Tensor
) -> torch.Tensor:
    model, shares = deepcopy(model), _Shuffled()
    for layer in last_layers:
        model.get_submodule(layer).register_forward_hook(lambda _, __, output: shares.sum_and_split(output))
    last_of = {enclosing(layer, sublayers): layer for layer in last_layers}
    planned = tuple(Sublayer(name=name, scattered_by=last_of.get(name)) for name in sublayers)
    split_along_sequence(model, SequenceSplit(blocks=tuple(blocks), sublayers=planned), shares, [blocks])
    with torch.no_grad():
        logits: torch.Tensor = model(input_ids=ids, use_cache=False).logits
    return logits


def _probe(model: PreTrainedModel, towers: Sequence[str], uncalled: Sequence[str], ids: torch.Tensor) -> SequenceProbe:
    modules = dict(model.named_modules())
    blocks = [name for name in find_blocks(modules, towers) if generalize(name) not in uncalled]
    sublayers = {name for block in blocks for name in _sublayers(block, modules[block])}
    linears = [name for name, each in modules.items() if isinstance(each, nn.Linear) and enclosing(name, sublayers)]
    calls, expected = _record_calls(model, list({*blocks, *sublayers, *linears}), ids)

    block_calls = [call for call in calls if call.name in blocks]
    is_chained = all(earlier.output is later.input for earlier, later in pairwise(block_calls))
    if [call.name for call in block_calls] != blocks or not is_chained:
        raise _UnsplittableError("its blocks do not each take the output of the one before")
    weights: dict[torch.Tensor, str] = {each: name for name, each in model.named_parameters()}
    sublayer_calls = [call for call in calls if call.name in sublayers]
    scopes = {*blocks, *sublayers}
    for call in sublayer_calls:
        _require_closed(call, (), weights, scopes)
    for call in block_calls:
        inner = [each for each in sublayer_calls if enclosing(each.name, [call.name])]
        _require_closed(call, inner, weights, scopes)

    last = _last_layers([call for call in calls if call.name not in blocks], sublayers)
    found = _logits_when_split(model, blocks, sublayers, [name for name in linears if generalize(name) in last], ids)
    if found.shape != expected.shape or not (found - expected).norm() <= _TOLERANCE * expected.norm():
        raise _UnsplittableError("its blocks mix tokens outside their attention and MLP")
    return SequenceProbe(sublayers=tuple(sorted(set(map(generalize, sublayers)))), last_layers=tuple(sorted(last)))


def _noise_on_shares(original: PreTrainedModel, blocks: Sequence[str]) -> Iterator[str]:
    """The miniature has no dropout, so the real model's config and blocks are asked."""
    for key, value in original.config.get_text_config().to_dict().items():
        if isinstance(value, float) and value and NOISE.fullmatch(key) and not _NOISE_ON_ALL_TOKENS.fullmatch(key):
            yield key
    for block in map(original.get_submodule, blocks):
        yield from (leaf for leaf, child in block.named_children() if isinstance(child, nn.Dropout) and child.p)


def probe_sequence(
    model: PreTrainedModel, original: PreTrainedModel, graph: ModelGraph, uncalled: Sequence[str], row: Sequence[int]
) -> SequenceProbe:
    if key := next(_noise_on_shares(original, graph.blocks), None):
        return SequenceProbe(obstacle=f"its {key} would draw the same mask for each rank's tokens")
    try:
        return _probe(model, graph.towers, uncalled, torch.tensor([row, row[::-1]]))
    except _UnsplittableError as error:
        return SequenceProbe(obstacle=str(error))
    except Exception:  # a model's own code may raise anything
        return SequenceProbe(obstacle="its blocks do not run on a share of the tokens")
