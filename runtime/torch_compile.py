"""Compiles the plan's blocks, where the run is long enough."""

from torch import nn

from shardplan.runtime.compat.torch import compile_with_fallback
from shardplan.schemas.plan.layout import Layout


def apply_compile(model: nn.Module, layout: Layout, run_tokens: int) -> None:
    """Inside `forward`, as checkpointing is. Like blocks share their code, and every length shares one graph."""
    if layout.compiled and run_tokens >= layout.compile_from_tokens:
        for block in map(model.get_submodule, layout.compiled):
            block.forward = compile_with_fallback(block.forward)
