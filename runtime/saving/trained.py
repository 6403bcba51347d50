"""What an export is made from: a model's structure, and a way to get each of its weights."""

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import nn

from shardplan.runtime.adapters import scheme_of
from shardplan.runtime.adapters.scheme import Tensors, Weights
from shardplan.runtime.compat.transformers import to_disk_layout
from shardplan.runtime.saving.rounding import stochastic_bf16
from shardplan.runtime.tensors import TORCH_DTYPES, persistent_buffers
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.adapters import spec_adapters, token_rows_in
from shardplan.schemas.plan.layout import PlannedParameter


def _layer_of(name: str) -> str:
    """The name up to its first number. Weights that share a tensor on disk share a layer."""
    found = re.match(r".*?\.\d+\.", name)
    return found[0] if found else ""


@dataclass(frozen=True)
class Trained:
    module: nn.Module
    """It gives the structure and the buffers. Its weights are not read."""
    plan: Plan
    is_first_rank: bool
    gather: Callable[[PlannedParameter], torch.Tensor | None]
    """A collective. The first rank gets the whole weight, in host memory, and the others None."""

    def gathered(self, wanted: dict[str, PlannedParameter]) -> Tensors:
        """A collective. Empty on all ranks but the first."""
        return {name: weight for name, planned in wanted.items() if (weight := self.gather(planned)) is not None}

    def _merged(self, name: str, planned: PlannedParameter, weight: torch.Tensor, adapters: Weights) -> torch.Tensor:
        dtype = TORCH_DTYPES[self.plan.dtypes.compute if planned.unpacked else planned.compute_dtype]
        if not planned.unpacked:
            weight = weight.to(dtype)  # to nearest, which gives the values that the model computed with
        for adapter in spec_adapters(self.plan.adapters):
            weight = scheme_of(adapter).merged(self.module, name, weight, adapters)
        if dtype == torch.bfloat16 and weight.dtype == torch.float32:
            weight = stochastic_bf16(weight, name)
        if rows := token_rows_in(self.plan.adapters):
            weight = scheme_of(rows).merged(self.module, name, weight, adapters)
        return weight.to(dtype)

    def layers(self, adapter_weights: Weights) -> Iterator[Tensors]:
        """The merged model's tensors as they are stored, a layer at a time. All ranks gather; only the first yields."""
        buffers = persistent_buffers(self.module)
        base = {name: each for each in self.plan.layout.parameters if (name := each.origin.base_name)}
        for _, names in itertools.groupby(sorted((*buffers, *base), key=_layer_of), key=_layer_of):
            layer: Tensors = {}
            for name in names:
                if (planned := base.get(name)) is None:
                    if self.is_first_rank:
                        layer[name] = buffers[name].detach().cpu()
                elif (weight := self.gather(planned)) is not None:
                    layer[name] = self._merged(name, planned, weight, adapter_weights)
            if layer:
                yield to_disk_layout(self.module, layer)
