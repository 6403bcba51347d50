"""Initial values for adapter weights that are loaded from a saved adapter, or computed from other weights."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import nn

from shardplan.files.paths import under
from shardplan.files.saved_adapters import adapter_weights_file, lost_rows_error, starts_anew, token_rows_saved_in
from shardplan.runtime.adapters import scheme_of
from shardplan.runtime.adapters.reading import Read, by_every_name
from shardplan.runtime.adapters.saved import read_adapter_weights, read_tensors
from shardplan.runtime.adapters.scheme import Tensors, bad_adapter
from shardplan.runtime.tensors import slices
from shardplan.runtime.weights.loading import ReadBase, Start, whole_initial_values
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.adapters import ResolvedTokenRows
from shardplan.schemas.plan.layout import Box


def _part_of(compute: Callable[[], torch.Tensor], box: Box) -> torch.Tensor:
    return compute()[slices(box)]


def _part_of_experts(compute: Callable[[range], torch.Tensor], box: Box) -> torch.Tensor:
    experts, *inner = box
    return compute(experts)[slices((range(len(experts)), *inner))]


def computed_starts(model: nn.Module, plan: Plan, read_base: ReadBase, device: torch.device) -> dict[str, Start]:
    """The weights that adapters compute from others, such as quantised layers."""
    read = Read(plan, read_base, device)
    starts: dict[str, Start] = {}
    for scheme in map(scheme_of, plan.adapters):
        for name, compute in scheme.computed(model).items():
            starts[name] = partial(_part_of, partial(compute, read))
        for name, compute_experts in scheme.computed_by_expert(model).items():
            starts[name] = partial(_part_of_experts, partial(compute_experts, read))
    return starts


def _continued_rows(rows: ResolvedTokenRows, folder: Path, plan: Plan, read_base: ReadBase) -> Tensors:
    """The tables for which the folder has rows. Tokens that it lacks keep the base model's."""
    saved = {each.module: each for each in token_rows_saved_in(folder)}
    stored = read_tensors(adapter_weights_file(folder)) if saved else {}
    planned = by_every_name(plan)
    places = {token: place for place, token in enumerate(rows.ids)}
    tables = {}
    for matrix in rows.untied_matrices:
        if found := saved.get(matrix.module):
            table = whole_initial_values(planned[matrix.rows], read_base, plan.training.seed)
            shape, wanted = tuple(stored[found.key].shape), (len(found.ids), table.shape[1])
            if shape != wanted:
                raise bad_adapter(f"{found.key} has the shape {shape} in {folder} and {wanted} here")
            table[[places[token] for token in found.ids]] = stored[found.key]
            tables[matrix.rows] = table
    return tables


def adapter_starts(
    model: nn.Module, plan: Plan, plan_folder: Path, read_base: ReadBase, device: torch.device
) -> dict[str, Start]:
    """The computed weights, and those that `init_from` names."""
    planned = by_every_name(plan)
    starts = computed_starts(model, plan, read_base, device)
    for adapter in plan.adapters:
        if adapter.init_from is None:
            continue
        folder = under(plan_folder, adapter.init_from)
        if starts_anew(adapter, folder):
            continue
        if error := lost_rows_error(plan, adapter.init_from, folder):
            raise ShardplanError(error)
        if isinstance(adapter, ResolvedTokenRows):
            weights = _continued_rows(adapter, folder, plan, read_base)
        else:
            weights = read_adapter_weights(folder, adapter)
        for name, weight in weights.items():
            if (shape := tuple(weight.shape)) != planned[name].shape:
                raise bad_adapter(f"{name} has the shape {shape} in {folder} and {planned[name].shape} here")
            starts[name] = partial(_part_of, weight.detach)
    return starts
