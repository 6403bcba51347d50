"""Activation checkpointing for the plan's blocks."""

from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint

from shardplan.runtime.torch_compile import CompiledForward
from shardplan.schemas.plan.layout import Layout


def apply_checkpointing(model: nn.Module, layout: Layout) -> None:
    """Wraps each block's `forward`, not the block, so that parameter names stay and FSDP's hooks run once."""
    for name in layout.checkpointed:
        block = model.get_submodule(name)
        if isinstance(block.forward, CompiledForward):
            block.forward = block.forward.checkpointed
        else:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
