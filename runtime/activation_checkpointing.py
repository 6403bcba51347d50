"""Recomputes the activations of the plan's blocks in the backward pass."""

from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint

from shardplan.schemas.plan.layout import Layout


def apply_checkpointing(model: nn.Module, layout: Layout) -> None:
    """Inside `forward`, so that names stay as they are and FSDP's hooks run once."""
    for name in layout.checkpointed:
        block = model.get_submodule(name)
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
