"""Reads from the autograd graph what feeds each linear layer, so that tensor-parallel styles can be checked."""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from shardplan.models.inspection.structure import find_blocks
from shardplan.runtime.compat.torch import input_shape_of_mean
from shardplan.schemas.graph.probe import Flow
from shardplan.schemas.names import generalize


def nodes_before(start: Any, stops: Container[object]) -> Iterator[Any]:
    seen, waiting = set(), [start]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            if node not in stops:
                waiting += [earlier for earlier, _ in node.next_functions]


def _averages(node: Any, width: int) -> bool:
    return bool(node.name().startswith("Mean") and input_shape_of_mean(node)[-1:] == (width,))


def trace_flows(model: PreTrainedModel, row: Sequence[int]) -> tuple[Flow, ...]:
    modules = dict(model.named_modules())
    stops: dict[object, str] = {}
    inputs: list[tuple[str, object, int]] = []

    def at_block(name: str, _: nn.Module, arguments: tuple[object, ...]) -> None:
        if arguments and isinstance(arguments[0], torch.Tensor):
            stops.setdefault(arguments[0].grad_fn, name)

    def at_linear(name: str, _: nn.Module, arguments: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
        inputs.append((name, arguments[0].grad_fn, arguments[0].shape[-1]))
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
    averaged = set()
    for layer, start, width in inputs:
        for node in nodes_before(start, stops):
            if node in stops:
                sources[layer].add(stops[node])
            elif getattr(node, "variable", None) in parameters:
                sources[layer].add(parameters[node.variable])
            elif _averages(node, width):
                averaged.add(layer)
    return tuple(
        Flow(layer=layer, sources=tuple(sorted(found)), averages_width=layer in averaged)
        for layer, found in sources.items()
    )
