"""FSDP's prefetching around dispatched experts.

By default FSDP overlaps an all-gather with compute because the host runs ahead of the device. The dispatch makes the
host wait. And in the backward pass, FSDP would ask for a block's experts only when it already needs them.
"""

from itertools import pairwise
from typing import cast

from torch import nn
from torch.distributed.fsdp import FSDPModule

from shardplan.schemas.names import enclosing, leaf_of, parent_of
from shardplan.schemas.plan.layout import Layout


def _units_by_block(model: nn.Module, layout: Layout) -> dict[str, list[FSDPModule]]:
    """For each numbered block that is a unit on this rank, in order: the block, then its dispatched experts."""
    names = [unit.modules[0] for unit in layout.units if len(unit.modules) == 1]
    blocks = {name: [name] for name in names if leaf_of(name).isdigit()}
    for experts in layout.dispatched_experts:
        if experts in names and (block := enclosing(parent_of(experts), blocks)):
            blocks[block].append(experts)
    in_order = [name for name, module in model.named_modules() if name in blocks and isinstance(module, FSDPModule)]
    return {block: [cast(FSDPModule, model.get_submodule(name)) for name in blocks[block]] for block in in_order}


def prefetch_around_experts(model: nn.Module, layout: Layout) -> None:
    """Only blocks prefetch. Under activation checkpointing, the experts' hooks run again in the backward pass."""
    if not layout.dispatched_experts:
        return
    for (earlier_name, earlier), (later_name, later) in pairwise(_units_by_block(model, layout).items()):
        is_one_stage = not layout.pipeline or len(layout.pipeline.stages_using((earlier_name, later_name))) == 1
        if is_one_stage and parent_of(earlier_name) == parent_of(later_name) and len(earlier) + len(later) > 2:
            earlier[0].set_modules_to_forward_prefetch([*earlier[1:], *later])
            later[0].set_modules_to_backward_prefetch([*later[1:], *earlier])
