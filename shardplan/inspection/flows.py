"""Reads from autograd what feeds each linear layer, which tells the compiler what a tensor-parallel cut reaches."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from shardplan.inspection.structure import find_blocks
from shardplan.schemas.graph import Flow
from shardplan.schemas.names import generalize


def _sources(start: Any, stops: Mapping[object, str], parameters: Mapping[torch.Tensor, str]) -> Iterator[str]:
    seen, waiting = set(), [start]
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if node in stops:
            yield stops[node]
        elif getattr(node, "variable", None) in parameters:
            yield parameters[node.variable]
        else:
            waiting += [earlier for earlier, _ in node.next_functions]


def trace_flows(model: PreTrainedModel, row: Sequence[int]) -> tuple[Flow, ...]:
    modules = dict(model.named_modules())
    stops: dict[object, str] = {}
    inputs: list[tuple[str, object]] = []

    def at_block(name: str, _: nn.Module, arguments: tuple[object, ...]) -> None:
        if arguments and isinstance(arguments[0], torch.Tensor):
            stops.setdefault(arguments[0].grad_fn, name)

    def at_linear(name: str, _: nn.Module, arguments: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
        inputs.append((name, arguments[0].grad_fn))
        output = output.clone()  # an in-place change to a view would bypass the view's own node
        stops[output.grad_fn] = name
        return output

    with ExitStack() as hooks:
        for block in find_blocks(modules):
            hooks.enter_context(modules[block].register_forward_pre_hook(partial(at_block, generalize(block))))
            for name, module in modules[block].named_modules(prefix=block):
                if type(module) is nn.Linear:
                    hooks.enter_context(module.register_forward_hook(partial(at_linear, generalize(name))))
        model(input_ids=torch.tensor([row]), use_cache=False)
    parameters: dict[torch.Tensor, str] = {each: generalize(name) for name, each in model.named_parameters()}
    sources: dict[str, set[str]] = defaultdict(set)
    for layer, node in inputs:
        sources[layer].update(_sources(node, stops, parameters))
    return tuple(Flow(layer=layer, sources=tuple(sorted(found))) for layer, found in sources.items())
