"""Applies `torch.compile` to the plan's blocks, if the run is long enough to repay it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, noop_context_fn

from shardplan.runtime.compat.torch import NOT_ONE_GRAPH, compile_whole, compile_with_fallback
from shardplan.runtime.parallel.experts import compile_local_experts
from shardplan.schemas.names import enclosing
from shardplan.schemas.plan.layout import Layout

ContextFn = Callable[[], Any]
"""What `checkpoint` takes as its `context_fn`."""


def _checkpointed(forward: Callable[..., Any], context_fn: ContextFn, /, *inputs: Any, **options: Any) -> Any:
    if context_fn is noop_context_fn:  # compiled code takes that only as the default
        return checkpoint(lambda: forward(*inputs, **options), use_reentrant=False)
    return checkpoint(lambda: forward(*inputs, **options), use_reentrant=False, context_fn=context_fn)


class CompiledForward:
    """A block's compiled `forward`. Blocks of one kind share their code, for every sequence length."""

    def __init__(self, block: nn.Module, has_experts: bool, broken: set[type]) -> None:
        self._plain = block.forward
        self._compiled = compile_with_fallback(block.forward)
        self._whole = compile_whole(_checkpointed)
        self._has_experts = has_experts
        self._class, self._broken = type(block), broken

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return self._compiled(*inputs, **options)

    def checkpointed(self, context_fn: ContextFn, otherwise: Callable[..., Any]) -> Callable[..., Any]:
        """A checkpoint inside the graph recomputes only what the backward pass reads, but allows no graph break.

        It also rounds at other places the second time, which could send a token to other experts.
        Such blocks run `otherwise`.
        """

        def forward(*inputs: Any, **options: Any) -> Any:
            if torch.is_grad_enabled() and not self._has_experts and self._class not in self._broken:
                try:
                    return self._whole(self._plain, context_fn, *inputs, **options)
                except NOT_ONE_GRAPH:  # raised before any of the block has run
                    self._broken.add(self._class)
            return otherwise(*inputs, **options)

        return forward


def apply_compile(model: nn.Module, layout: Layout, run_tokens: int) -> None:
    if run_tokens < layout.compile_from_tokens:
        return
    with_experts = {enclosing(name, layout.compiled) for name in layout.grouped_experts}
    broken: set[type] = set()
    for name in layout.compiled:
        block = model.get_submodule(name)
        block.forward = CompiledForward(block, name in with_experts, broken)
    for name in layout.dispatched_experts:
        if enclosing(name, layout.compiled):
            compile_local_experts(model.get_submodule(name))
