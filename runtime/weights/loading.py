"""Gives each sharded parameter its values. A rank reads or draws only its own part."""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import assert_never

import torch
import torch.distributed as dist
from torch import nn
from transformers import PreTrainedModel

from shardplan.runtime.compat.torch import like
from shardplan.runtime.compat.transformers import Recipe, find_recipes, unexplained_keys
from shardplan.runtime.conformance import plan_mismatch
from shardplan.runtime.parallel.ranks import Ranks
from shardplan.runtime.precision import cast_unmanaged_on_use
from shardplan.runtime.tensors import TORCH_DTYPES, parameters_by_name, persistent_buffers, set_tensor, slices
from shardplan.runtime.weights.files import WeightFiles, bad_weights
from shardplan.runtime.weights.model_init import Initial
from shardplan.runtime.weights.random_init import random_shard
from shardplan.schemas.origins import BaseOrigin, Computed, Constant, InitializedByModel, Normal, Stored, Uniform
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.layout import Box, Layout, PlannedParameter

ReadBase = Callable[[BaseOrigin, tuple[int, ...], Box], torch.Tensor]
"""From a base weight's origin, its shape and the part that is wanted, to that part's values."""
ReadShard = Callable[[PlannedParameter], torch.Tensor]
"""From a parameter to the first values of this rank's shard of it."""
Starts = Mapping[str, Callable[[], torch.Tensor]]


def random_base(initial: Mapping[str, Initial | None], seed: int) -> ReadBase:
    def read(origin: BaseOrigin, shape: tuple[int, ...], box: Box) -> torch.Tensor:
        assert isinstance(origin, InitializedByModel)
        start = initial[origin.base_name]
        if isinstance(start, torch.Tensor):
            return start[slices(box)]
        return random_shard(start or origin.fallback, origin.base_name, shape, box, seed)

    return read


def require_shape(name: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if found != wanted:
        raise bad_weights(f"{name} has the shape {found} in the weight files and {wanted} in the model")


def _read(
    model: PreTrainedModel, files: WeightFiles, recipe: Recipe, name: str, shape: tuple[int, ...], box: Box
) -> torch.Tensor:
    # transformers' own sharded loader slices before it converts, which is wrong wherever a converter moves the cut dim.
    if recipe.converter is None:
        key = recipe.keys[""][0]
        require_shape(name, files.shape(key), shape)
        return files.read_weight(key, box)
    if not recipe.stacks_experts:
        converted = recipe.convert(model, files.read_weight)[name]
        require_shape(name, tuple(converted.shape), shape)
        return converted[slices(box)]
    if any(len(keys) != shape[0] for keys in recipe.keys.values()):
        raise bad_weights(f"the weight files do not hold all {shape[0]} experts of {name}")
    experts = []
    for index in box[0]:
        (expert,) = recipe.convert(model, files.read_weight, only=index)[name]
        require_shape(name, (shape[0], *expert.shape), shape)
        experts.append(expert[slices(box[1:])].contiguous())
    return torch.stack(experts) if experts else torch.empty(tuple(map(len, box)))


def pretrained_base(model: PreTrainedModel, plan: Plan, base: Path) -> ReadBase:
    """Call it before adapters rename anything. It loads the persistent buffers at once."""
    files = WeightFiles(plan.model, base)
    parameters, buffers = parameters_by_name(model), persistent_buffers(model)
    recipes = find_recipes(model, files.keys(), parameters.keys() | buffers.keys())
    stored: dict[nn.Parameter, list[str]] = {parameter: [] for parameter in parameters.values()}
    for name in parameters.keys() & recipes.keys():
        stored[parameters[name]].append(name)
    missing = [name for name, parameter in model.named_parameters() if not stored[parameter]]
    used = {key for recipe in recipes.values() for keys in recipe.keys.values() for key in keys}
    missing_buffers, unused = unexplained_keys(model, buffers.keys() - recipes.keys(), files.keys() - used)
    if missing := missing + missing_buffers:
        raise bad_weights(f"the weight files lack {len(missing)} of the model's tensors, first {missing[0]}")
    # Not an error: a config with fewer layers, or without an extra head, is a usual way to train part of a model.
    if unused and dist.get_rank() == 0:
        print(f"{len(unused)} tensors in the weight files are not in the model, first {unused[0]}", file=sys.stderr)
    for name in buffers.keys() & recipes.keys():
        recipe = recipes[name]
        value = recipe.convert(model, files.read)[name] if recipe.converter else files.read(recipe.keys[""][0])
        require_shape(name, tuple(value.shape), tuple(buffers[name].shape))
        buffers[name].copy_(value)

    def read(origin: BaseOrigin, shape: tuple[int, ...], box: Box) -> torch.Tensor:
        names = sorted(stored[parameters[origin.base_name]])
        first, *copies = (_read(model, files, recipes[each], each, shape, box) for each in names)
        if not all(torch.equal(first.float(), copy.float()) for copy in copies):
            message = f"the config ties {' and '.join(names)}, but the weight files hold different values for them"
            raise bad_weights(message, "set tie_word_embeddings to false in config.json")
        return first

    return read


def initial_values(planned: PlannedParameter, box: Box, read_base: ReadBase, seed: int) -> torch.Tensor:
    """A part of the weight as its origin gives it, before any quantising."""
    origin, shape = planned.origin, planned.unpacked or planned.shape
    match origin:
        case Stored() | InitializedByModel():
            return read_base(origin, shape, box)
        case Normal() | Uniform() | Constant():
            return random_shard(origin, planned.name, shape, box, seed)
        case Computed():
            raise plan_mismatch(f"no adapter computes {planned.name}")
        case _:
            assert_never(origin)


def starting_shards(plan: Plan, ranks: Ranks, read_base: ReadBase, starts: Starts) -> ReadShard:
    """A weight in `starts` takes its values from there, and any other from its origin."""

    def read(planned: PlannedParameter) -> torch.Tensor:
        box = planned.box(plan.layout.mesh, ranks.coordinates)
        if planned.name in starts:
            return starts[planned.name]()[slices(box)]
        return initial_values(planned, box, read_base, plan.training.seed)

    return read


def fill_parameters(model: nn.Module, layout: Layout, ranks: Ranks, read_shard: ReadShard) -> None:
    """Moves a sharded model from the meta device to this rank's, one weight at a time."""
    live = parameters_by_name(model)
    aliases = {tie[0]: tie for tie in layout.ties}
    for planned in layout.parameters:
        device = torch.device("cpu") if layout.cpu_offload and planned.unit else ranks.device
        dtype = TORCH_DTYPES[planned.dtype]
        shard = read_shard(planned).to(device, dtype, copy=True, memory_format=torch.contiguous_format)
        filled = nn.Parameter(like(live[planned.name], shard), requires_grad=planned.trainable)
        set_tensor(model, aliases.get(planned.name, [planned.name]), filled)
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        set_tensor(model, [name], buffer.to(ranks.device))
    cast_unmanaged_on_use(model, layout)
