"""Applies `torch.compile` to the plan's blocks, if the run is long enough to repay it."""

from torch import nn

from shardplan.runtime.compat.torch import compile_with_fallback
from shardplan.schemas.plan.layout import Layout


def apply_compile(model: nn.Module, layout: Layout, run_tokens: int) -> None:
    """Wraps each block's `forward`. Blocks of one kind share their compiled code, for every sequence length."""
    if layout.compiled and run_tokens >= layout.compile_from_tokens:
        for block in map(model.get_submodule, layout.compiled):
            block.forward = compile_with_fallback(block.forward)
