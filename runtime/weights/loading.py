"""Gives each sharded parameter its initial values. A rank reads or samples only its own shard."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import assert_never

import torch
from torch import nn

from shardplan.runtime.compat.torch import like
from shardplan.runtime.conformance import plan_mismatch
from shardplan.runtime.parallel.ranks import Ranks
from shardplan.runtime.parallel.stages import absent_weight
from shardplan.runtime.precision import cast_unmanaged_on_use
from shardplan.runtime.tensors import TORCH_DTYPES, parameters_by_name, set_tensor, slices
from shardplan.runtime.weights.model_init import Initial
from shardplan.runtime.weights.random_init import random_shard
from shardplan.runtime.weights.sharing import computed_in_turns
from shardplan.runtime.weights.vocabulary import chosen_rows, extended_part
from shardplan.schemas.origins import (
    BaseOrigin,
    Computed,
    Constant,
    Extended,
    InitializedByModel,
    Normal,
    RowsOf,
    Stored,
    Uniform,
)
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.layout import Box, Layout, PlannedParameter

ReadBase = Callable[[BaseOrigin, tuple[int, ...], Box], torch.Tensor]
"""Returns a part of a base weight, given the weight's origin, its full shape and the part."""
ReadShard = Callable[[PlannedParameter], torch.Tensor]
"""Returns the initial values of this rank's shard of a parameter."""
Start = Callable[[Box], torch.Tensor]
"""Returns a part of a weight's initial values. Called one at a time, such functions need little memory."""
Starts = Mapping[str, Start]


def whole_box(shape: tuple[int, ...]) -> Box:
    return tuple(map(range, shape))


def random_base(initial: Mapping[str, Initial | None], seed: int) -> ReadBase:
    def read(origin: BaseOrigin, shape: tuple[int, ...], box: Box) -> torch.Tensor:
        assert isinstance(origin, InitializedByModel)
        start = initial[origin.base_name]
        if isinstance(start, torch.Tensor):
            return start[slices(box)]
        return random_shard(start or origin.fallback, origin.base_name, shape, box, seed)

    return read


def _base_values(read_base: ReadBase, origin: BaseOrigin | Extended, shape: tuple[int, ...], box: Box) -> torch.Tensor:
    if not isinstance(origin, Extended):
        return read_base(origin, shape, box)
    stored_shape = (origin.stored_rows, *shape[1:])
    return extended_part(partial(read_base, Stored(base_name=origin.base_name), stored_shape), stored_shape, box)


def initial_values(planned: PlannedParameter, box: Box, read_base: ReadBase, seed: int) -> torch.Tensor:
    """The part `box` of a weight's initial values, before any quantisation."""
    origin, shape = planned.origin, planned.unpacked or planned.shape
    match origin:
        case Stored() | InitializedByModel() | Extended():
            return _base_values(read_base, origin, shape, box)
        case RowsOf():
            matrix_shape = (origin.matrix_rows, *shape[1:])
            return chosen_rows(partial(_base_values, read_base, origin.matrix, matrix_shape), origin.ids, box)
        case Normal() | Uniform() | Constant():
            return random_shard(origin, planned.name, shape, box, seed)
        case Computed():
            raise plan_mismatch(f"no adapter computes {planned.name}")
        case _:
            assert_never(origin)


def whole_initial_values(planned: PlannedParameter, read_base: ReadBase, seed: int) -> torch.Tensor:
    return initial_values(planned, whole_box(planned.unpacked or planned.shape), read_base, seed)


def _device_of(planned: PlannedParameter, layout: Layout, ranks: Ranks) -> torch.device:
    return torch.device("cpu") if layout.cpu_offload and planned.unit else ranks.device


def _is_computed_whole(planned: PlannedParameter) -> bool:
    """Experts are quantised one by one, so each rank takes only its own."""
    return len(planned.unpacked or ()) == 2 or isinstance(planned.origin, Computed)


def _shared_out_shards(plan: Plan, ranks: Ranks, starts: Starts) -> dict[str, torch.Tensor]:
    """A collective. This rank's shards of the weights that adapters compute. Only one rank computes each."""
    if plan.model.init != "pretrained":  # reading a caller's module is a collective, so all must read the same weight
        return {}
    layout = plan.layout
    computed = [each for each in layout.parameters if _is_computed_whole(each)]
    wanted = [each for each in computed if each.name in starts]
    shards = {}
    for planned, whole in computed_in_turns(
        wanted, lambda each: starts[each.name](whole_box(each.shape)), layout, ranks
    ):
        shard = whole[slices(planned.box(layout.mesh, ranks.coordinates))]
        shards[planned.name] = shard.to(_device_of(planned, layout, ranks), copy=True)
    return shards


def starting_shards(plan: Plan, ranks: Ranks, read_base: ReadBase, starts: Starts) -> ReadShard:
    """A collective. A weight in `starts` takes its values from there, and any other from its origin."""
    ready = _shared_out_shards(plan, ranks, starts)

    def read(planned: PlannedParameter) -> torch.Tensor:
        if planned.name in ready:
            return ready.pop(planned.name)
        box = planned.box(plan.layout.mesh, ranks.coordinates)
        if planned.name in starts:
            return starts[planned.name](box)
        return initial_values(planned, box, read_base, plan.training.seed)

    return read


def fill_parameters(model: nn.Module, layout: Layout, ranks: Ranks, read_shard: ReadShard) -> None:
    """Moves a sharded model from the meta device to this rank's, one weight at a time. Other stages' are not read."""
    live = parameters_by_name(model)
    aliases = {tie[0]: tie for tie in layout.ties}
    local_names = {planned.name for planned in layout.local_parameters(ranks.coordinates)}
    for planned in layout.parameters:
        names = aliases.get(planned.name, [planned.name])
        if planned.name not in local_names:
            set_tensor(model, names, absent_weight(live[planned.name], ranks.device))
            continue
        device = _device_of(planned, layout, ranks)
        dtype = TORCH_DTYPES[planned.dtype]
        shard = read_shard(planned).to(device, dtype, copy=True, memory_format=torch.contiguous_format)
        filled = nn.Parameter(like(live[planned.name], shard), requires_grad=planned.trainable)
        set_tensor(model, names, filled)
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        set_tensor(model, [name], buffer.to(ranks.device))
    cast_unmanaged_on_use(model, layout)
