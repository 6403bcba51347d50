"""Activation checkpointing and offloading for the plan's blocks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, noop_context_fn

from shardplan.runtime.activation_offload import apply_offload
from shardplan.runtime.costly_operators import base_matrices, contexts_in_graph
from shardplan.runtime.selective_checkpointing import contexts
from shardplan.runtime.torch_compile import CompiledForward, ContextFn
from shardplan.schemas.plan.layout import Layout


def _checkpointed(forward: Callable[..., Any], context_fn: ContextFn, /, *inputs: Any, **options: Any) -> Any:
    """`checkpoint` finds the device, and what to save, only among positional arguments."""
    if inputs:
        return checkpoint(partial(forward, **options), *inputs, use_reentrant=False, context_fn=context_fn)
    name = next(name for name, value in options.items() if torch.is_tensor(value))
    hidden = options.pop(name)
    return _checkpointed(lambda value: forward(**{name: value}, **options), context_fn, hidden)


def _apply(block: nn.Module, eager: ContextFn, around_graphs: ContextFn, in_graph: ContextFn | None) -> None:
    forward = block.forward
    if not isinstance(forward, CompiledForward):
        block.forward = partial(_checkpointed, forward, eager)
        return
    around = partial(_checkpointed, forward, around_graphs)
    block.forward = forward.checkpointed(in_graph, otherwise=around) if in_graph else around


def apply_checkpointing(model: nn.Module, layout: Layout) -> None:
    """Wraps each block's `forward`, not the block, so that parameter names stay and FSDP's hooks run once."""
    for block in map(model.get_submodule, layout.checkpointed):
        _apply(block, noop_context_fn, noop_context_fn, noop_context_fn)
    if layout.selectively_checkpointed:
        matrices = base_matrices(layout)
        eager = partial(contexts, matrices, is_compiled=False)
        # Inductor reduces in place, so only the partial sums could be kept, which may be several times as large.
        around_graphs = partial(contexts, base_matrices(layout, with_rowwise=False), is_compiled=True)
        # In a graph, a quantised layer's own checkpoint would overrule the block's.
        is_quantized = any(each.unpacked for each in layout.parameters)
        in_graph = None if is_quantized else contexts_in_graph(matrices)
        for block in map(model.get_submodule, layout.selectively_checkpointed):
            _apply(block, eager, around_graphs, in_graph)
    for blocks in layout.by_stage(layout.offloaded):
        apply_offload(model, blocks)
