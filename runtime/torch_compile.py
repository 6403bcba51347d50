"""Compiles the plan's blocks, where the run is long enough."""

import torch
from torch import nn

from shardplan.schemas.plan.layout import Layout


def apply_compile(model: nn.Module, layout: Layout, run_tokens: int) -> None:
    """Inside `forward`, as checkpointing is. Like blocks share their code, and every length shares one graph."""
    if layout.compiled and run_tokens >= layout.compile_from_tokens:
        # A block that cannot be compiled, as on a node with no C++ compiler, logs why and runs as it is.
        torch._dynamo.config.suppress_errors = True
        for block in map(model.get_submodule, layout.compiled):
            block.forward = torch.compile(block.forward, dynamic=True)
