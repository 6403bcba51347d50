"""Reads each rank's shard of a pretrained model's weights from its safetensors files."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import nn
from transformers import Conv1D, PreTrainedModel

from shardplan.files.weight_headers import bad_weights, wrong_shape
from shardplan.runtime.compat.transformers import Recipe, find_recipes, unexplained_keys
from shardplan.runtime.tensors import parameters_by_name, persistent_buffers, slices
from shardplan.runtime.weights.files import WeightFiles
from shardplan.runtime.weights.four_bit import stacked_sections
from shardplan.runtime.weights.loading import ReadBase
from shardplan.schemas.origins import BaseOrigin
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.layout import Box
from shardplan.schemas.plan.packing import Packing

T = TypeVar("T")


@dataclass(frozen=True)
class Unbuilt:
    """The tensors of the weight files that a model has no place for."""

    keys: tuple[str, ...]
    base: Path
    """Where the path of the model's source starts."""


# Recorded while the model still has its own names, which adapters then change.
_UNBUILT: WeakKeyDictionary[nn.Module, Unbuilt] = WeakKeyDictionary()


def unbuilt_in(model: nn.Module) -> Unbuilt | None:
    """None unless `pretrained_base` found some, counting those that transformers ignores without a word."""
    return _UNBUILT.get(model)


def require_shape(name: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if found != wanted:
        raise wrong_shape(name, found, wanted)


def joining_of(model: PreTrainedModel, recipe: Recipe, name: str, dims: int) -> tuple[list[list[str]], int]:
    """How an expert's stored pieces, such as its gate and its up, are joined: in which order, and along which dim.

    A piece is given as its key in each expert. Converting one number for each piece shows the answer.
    """
    pieces = list(recipe.keys.values())
    numbers = {keys[0]: torch.full((1,) * dims, number) for number, keys in enumerate(pieces)}
    (joined,) = recipe.convert(model, numbers.__getitem__, only=0)[name]
    return [pieces[number] for number in joined.flatten().tolist()], joined.shape.index(len(pieces))


def _replaced(values: tuple[T, ...], index: int, value: T) -> tuple[T, ...]:
    return (*values[:index], value, *values[index + 1 :])


def _require_all_experts(recipe: Recipe, name: str, shape: tuple[int, ...]) -> None:
    if not recipe.stacks_experts or any(len(keys) != shape[0] for keys in recipe.keys.values()):
        raise bad_weights(f"the weight files do not hold all {shape[0]} experts of {name}")


def _read_experts(
    model: PreTrainedModel, files: WeightFiles, recipe: Recipe, name: str, shape: tuple[int, ...], box: Box
) -> torch.Tensor:
    """For a weight that is stored an expert at a time. Of each stored tensor, only what lies in `box` is read."""
    _require_all_experts(recipe, name, shape)
    if not all(box):
        return torch.empty(tuple(map(len, box)))
    expert_shape, inner = shape[1:], box[1:]
    pieces, dim = joining_of(model, recipe, name, len(expert_shape))

    def read_expert(index: int) -> torch.Tensor:
        keys = [piece[index] for piece in pieces]
        shapes = [files.shape(key) for key in keys]
        widths = [found[dim] if dim < len(found) else 0 for found in shapes]
        for found in shapes:
            require_shape(name, (shape[0], *_replaced(found, dim, sum(widths))), shape)
        parts = []
        for key, start, width in zip(keys, accumulate(widths, initial=0), widths, strict=False):
            if span := range(max(inner[dim].start - start, 0), min(inner[dim].stop - start, width)):
                parts.append(files.read_weight(key, _replaced(inner, dim, span)))
        return torch.cat(parts, dim)

    return torch.stack([read_expert(index) for index in box[0]])


def _read(
    model: PreTrainedModel, files: WeightFiles, recipe: Recipe, name: str, shape: tuple[int, ...], box: Box
) -> torch.Tensor:
    # transformers' own sharded loader slices before it converts, which is wrong if a converter moves the sharded dim.
    if recipe.converter is None:
        key = recipe.plain_key
        require_shape(name, files.shape(key), shape)
        return files.read_weight(key, box)
    if recipe.stacks_experts:
        return _read_experts(model, files, recipe, name, shape, box)
    converted = recipe.convert(model, files.read_weight)[name]
    require_shape(name, tuple(converted.shape), shape)
    return converted[slices(box)]


def transposed_keys(model: nn.Module, recipes: Mapping[str, Recipe]) -> set[str]:
    """The keys on disk of the weights of `Conv1D` layers."""
    names = (f"{name}.weight" for name, module in model.named_modules() if isinstance(module, Conv1D))
    return {recipes[name].plain_key for name in names if name in recipes and recipes[name].converter is None}


@dataclass(frozen=True)
class PretrainedReader:
    """A `ReadBase`. Weights have their names in the base model."""

    model: PreTrainedModel
    files: WeightFiles
    recipes: Mapping[str, Recipe]
    stored_as: Mapping[str, list[str]]
    """For each weight, those of its names that have a recipe. A tied one may have several."""

    def __call__(self, origin: BaseOrigin, shape: tuple[int, ...], box: Box) -> torch.Tensor:
        names = self.stored_as[origin.base_name]
        first, *copies = (_read(self.model, self.files, self.recipes[each], each, shape, box) for each in names)
        if not all(torch.equal(first.float(), copy.float()) for copy in copies):
            message = f"the config ties {' and '.join(names)}, but the weight files hold different values for them"
            raise bad_weights(message, "set tie_word_embeddings to false in config.json")
        return first

    def four_bit_sections(
        self, name: str, shape: tuple[int, ...], packing: Packing, experts: range | None
    ) -> Iterator[list[torch.Tensor]]:
        """The stored values and scales: of a linear layer's weight, or of each of these experts in turn."""
        files, recipe = self.files, self.recipes[name]
        if experts is None:
            require_shape(name, files.shape(recipe.plain_key), shape)
            files.require_four_bit(recipe.plain_key, packing)
            yield files.four_bit(recipe.plain_key).sections(packing)
            return
        _require_all_experts(recipe, name, shape)
        pieces, _ = joining_of(self.model, recipe, name, dims=2)
        for index in experts:
            keys = [piece[index] for piece in pieces]
            rows = sum(files.shape(key)[0] for key in keys)
            for key in keys:
                files.require_four_bit(key, packing)
                require_shape(name, (shape[0], rows, *files.shape(key)[1:]), shape)
            yield stacked_sections([files.four_bit(key) for key in keys])


def pretrained_base(model: PreTrainedModel, plan: Plan, base: Path) -> ReadBase:
    """Loads the persistent buffers, and returns a reader of the weights. Call it before adapters rename any."""
    files = WeightFiles.of(plan.model, base)
    parameters, buffers = parameters_by_name(model), persistent_buffers(model)
    recipes = find_recipes(model, files.keys(), parameters.keys() | buffers.keys())
    files.transposed = transposed_keys(model, recipes)
    stored: dict[nn.Parameter, list[str]] = {parameter: [] for parameter in parameters.values()}
    for name in parameters.keys() & recipes.keys():
        stored[parameters[name]].append(name)
    missing = [name for name, parameter in model.named_parameters() if not stored[parameter]]
    used = {key for recipe in recipes.values() for keys in recipe.keys.values() for key in keys}
    if unbuilt := files.keys() - used:
        _UNBUILT[model] = Unbuilt(tuple(sorted(unbuilt)), base.absolute())
    missing_buffers, unused = unexplained_keys(model, buffers.keys() - recipes.keys(), unbuilt)
    if missing := missing + missing_buffers:
        raise bad_weights(f"the weight files lack {len(missing)} of the model's tensors, first {missing[0]}")
    # Not an error: a config with fewer layers, or without an extra head, is a usual way to train part of a model.
    if unused and dist.get_rank() == 0:
        print(f"{len(unused)} tensors in the weight files are not in the model, first {unused[0]}", file=sys.stderr)
    for name in buffers.keys() & recipes.keys():
        recipe = recipes[name]
        value = recipe.convert(model, files.read)[name] if recipe.converter else files.read(recipe.plain_key)
        require_shape(name, tuple(value.shape), tuple(buffers[name].shape))
        buffers[name].copy_(value)
    return PretrainedReader(model, files, recipes, {name: sorted(stored[each]) for name, each in parameters.items()})
