"""Checks that the live model matches the plan."""

from collections.abc import Iterable, Iterator

from torch import nn
from torch.distributed.tensor import DTensor

from shardplan.runtime.compat.torch import local
from shardplan.runtime.parallel.ranks import Ranks
from shardplan.runtime.tensors import TORCH_DTYPES, parameters_by_name
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.plan.layout import Layout


def plan_mismatch(difference: str) -> ShardplanError:
    hint = "the model or a library changed: run `shardplan inspect` on the model, then compile again"
    return ShardplanError(codes.PLAN_MISMATCH.at("", f"the live model differs from the plan: {difference}", hint))


def _stop_on(differences: Iterable[str]) -> None:
    if found := list(differences):
        raise plan_mismatch(found[0] + (f", and {len(found) - 1} more" if len(found) > 1 else ""))


def _structure_differences(model: nn.Module, layout: Layout) -> Iterator[str]:
    live = parameters_by_name(model)
    first_name = {each.name: each.name for each in layout.parameters}
    first_name |= {alias: tie[0] for tie in layout.ties for alias in tie}
    if live.keys() != first_name.keys():
        yield from (f"{name} is missing" for name in first_name if name not in live)
        yield from (f"{name} is not in the plan" for name in live if name not in first_name)
        return
    yield from (f"{name} is not tied to {first}" for name, first in first_name.items() if live[name] is not live[first])
    if len(set(live.values())) < len(layout.parameters):
        yield "it has a tie that the plan lacks"
    for planned in layout.parameters:
        if (shape := tuple(live[planned.name].shape)) != planned.shape:
            yield f"{planned.name} has the shape {shape}, not {planned.shape}"


def _splits(parameter: nn.Parameter) -> set[tuple[str, int]]:
    if not isinstance(parameter, DTensor):
        return set()
    mesh = parameter.device_mesh
    return {
        (axis, placement.dim % parameter.ndim)  # type: ignore[attr-defined]
        for axis, size, placement in zip(mesh.mesh_dim_names or (), mesh.shape, parameter.placements, strict=True)
        if size > 1 and not placement.is_replicate()
    }


def _placement_differences(model: nn.Module, layout: Layout, ranks: Ranks) -> Iterator[str]:
    live = parameters_by_name(model)
    for planned in layout.local_parameters(ranks.coordinates):
        parameter = live[planned.name]
        local_shape = tuple(map(len, planned.box(layout.mesh, ranks.coordinates)))
        if parameter.dtype != TORCH_DTYPES[planned.dtype]:
            yield f"{planned.name} is {parameter.dtype}, not {planned.dtype}"
        if parameter.requires_grad != planned.trainable:
            yield f"{planned.name} is {'frozen' if planned.trainable else 'trainable'}"
        if _splits(parameter) != {(split.axis, split.dim) for split in planned.splits}:
            yield f"{planned.name} is sharded along {sorted(_splits(parameter))}"
        elif all(local_shape) and tuple(local(parameter).shape) != local_shape:
            yield f"the local shard of {planned.name} has the shape {tuple(local(parameter).shape)}, not {local_shape}"


def require_structure(model: nn.Module, layout: Layout) -> None:
    """Checks the parameters' names, shapes and ties."""
    _stop_on(_structure_differences(model, layout))


def require_placements(model: nn.Module, layout: Layout, ranks: Ranks) -> None:
    """Checks the structure again, and each parameter's dtype, trainability and local shard."""
    require_structure(model, layout)
    _stop_on(_placement_differences(model, layout, ranks))
