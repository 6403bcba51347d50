"""Folds the adapters into a model's weights. The ranks share that work, a whole weight to a rank.

One rank merges a weight on its CPU just as one process would, so the result does not depend on the layout.
"""

import math
from collections.abc import Collection, Iterable

import torch
import torch.distributed as dist

from shardplan.runtime.adapters import scheme_of
from shardplan.runtime.adapters.saved import under_every_name
from shardplan.runtime.adapters.scheme import Tensors
from shardplan.runtime.parallel.control import from_every_rank
from shardplan.runtime.parallel.transfer import broadcast_in_pieces
from shardplan.runtime.saving.rounding import stochastic_bf16
from shardplan.runtime.saving.trained import Trained
from shardplan.runtime.tensors import TORCH_DTYPES
from shardplan.schemas.merging import weights_to_merge
from shardplan.schemas.plan.adapters import spec_adapters, token_rows_in
from shardplan.schemas.plan.layout import PlannedParameter


def _assign(parameters: Iterable[PlannedParameter], world_size: int) -> dict[str, int]:
    """A rank for each weight: the largest first, each to the rank with the least work so far."""
    sizes = {each.name: math.prod(each.unpacked or each.shape) for each in parameters}
    loads = [0] * world_size
    assigned = {}
    for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
        assigned[name] = loads.index(min(loads))
        loads[assigned[name]] += sizes[name]
    return assigned


def _on_every_rank(trained: Trained, adapter_weights: Tensors) -> Tensors:
    """A collective. The weights that the adapters add, which only the first rank has so far."""
    plan = trained.plan
    names = {name for adapter in plan.adapters for name in adapter.weights}
    weights = {}
    for planned in plan.layout.parameters:
        if planned.name in names and not planned.origin.base_name:
            weight = torch.empty(planned.shape, dtype=torch.float32)
            if trained.is_first_rank:
                weight = adapter_weights[planned.name].contiguous()
            broadcast_in_pieces(weight, 0, trained.device)
            weights[planned.name] = weight
    return under_every_name(plan.adapters, weights)


class Merger:
    """Making one is a collective. The first rank passes the adapters' weights."""

    def __init__(self, trained: Trained, adapter_weights: Tensors) -> None:
        plan = trained.plan
        self._trained = trained
        self._adapter_weights = _on_every_rank(trained, adapter_weights)
        self._shared_out = weights_to_merge(plan.adapters, plan.layout.parameters)
        self.parameters = {name: each for each in plan.layout.parameters if (name := each.origin.base_name)}
        """The base model's, by their names in it."""

    def blank(self, name: str, device: str = "meta") -> torch.Tensor:
        """An empty tensor with the merged weight's shape and dtype."""
        planned = self.parameters[name]
        dtype = self._trained.plan.dtypes.compute if planned.unpacked else planned.compute_dtype
        return torch.empty(planned.unpacked or planned.shape, dtype=TORCH_DTYPES[dtype], device=device)

    def _merge(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        module, adapters = self._trained.module, self._trained.plan.adapters
        dtype = self.blank(name).dtype
        if not self.parameters[name].unpacked:
            weight = weight.to(dtype)  # to nearest, which gives the values that the model computed with
        for adapter in spec_adapters(adapters):
            weight = scheme_of(adapter).merged(module, name, weight, self._adapter_weights)
        if dtype == torch.bfloat16 and weight.dtype == torch.float32:
            weight = stochastic_bf16(weight, name)
        if rows := token_rows_in(adapters):
            weight = scheme_of(rows).merged(module, name, weight, self._adapter_weights)
        return weight.to(dtype).contiguous()

    def merged(self, names: Collection[str]) -> Tensors:
        """A collective. The first rank gets these weights as they are exported, and the others nothing."""
        trained = self._trained
        wanted = {name: self.parameters[name] for name in names}
        assigned = _assign((each for each in wanted.values() if each.name in self._shared_out), dist.get_world_size())
        weights: Tensors = {}
        own: list[str] = []
        for name, planned in wanted.items():
            weight = trained.gather(planned, assigned.get(planned.name, 0))
            if weight is not None and planned.name in assigned:
                weights[name] = weight  # merged below, so that no rank waits for it in the next gather
                own.append(name)
            elif weight is not None:
                weights[name] = self._merge(name, weight)

        def merge_own() -> None:
            for name in own:
                weights[name] = self._merge(name, weights[name])

        from_every_rank(merge_own)
        for name, planned in wanted.items():
            if source := assigned.get(planned.name):
                if trained.is_first_rank:
                    weights[name] = self.blank(name, "cpu")
                    weight = weights[name]
                else:
                    weight = weights.pop(name) if name in weights else self.blank(name)
                broadcast_in_pieces(weight, source, trained.device)
        return weights
