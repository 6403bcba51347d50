"""Reads the initial values that an adapter computes its weights from. Names are those in the live model."""

from collections.abc import Iterator

import torch

from shardplan.runtime.tensors import TORCH_DTYPES
from shardplan.runtime.weights.loading import ReadBase, initial_values, whole_initial_values
from shardplan.runtime.weights.pretrained import PretrainedReader
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.layout import PlannedParameter
from shardplan.schemas.plan.packing import Packing


def by_every_name(plan: Plan) -> dict[str, PlannedParameter]:
    planned = {parameter.name: parameter for parameter in plan.layout.parameters}
    return planned | {alias: planned[tie[0]] for tie in plan.layout.ties for alias in tie}


class Read:
    def __init__(self, plan: Plan, read_base: ReadBase, device: torch.device) -> None:
        self._plan, self._planned, self._read_base = plan, by_every_name(plan), read_base
        self.device = device

    def __call__(self, name: str) -> torch.Tensor:
        """The unsharded weight. One of the base model is on the device, in the compute dtype."""
        planned = self._planned[name]
        values = whole_initial_values(planned, self._read_base, self._plan.training.seed)
        return values.to(self.device, TORCH_DTYPES[self._plan.dtypes.compute]) if planned.origin.base_name else values

    def experts(self, name: str, chosen: range) -> torch.Tensor:
        """Their whole matrices, wherever they were read to."""
        planned = self._planned[name]
        _, *matrix = planned.unpacked or planned.shape
        return initial_values(planned, (chosen, *map(range, matrix)), self._read_base, self._plan.training.seed)

    def stored_sections(
        self, name: str, packing: Packing, experts: range | None = None
    ) -> Iterator[list[torch.Tensor]]:
        """From a checkpoint in 4 bits: the sections of a linear layer's weight, or of each expert's matrix in turn."""
        planned = self._planned[name]
        assert isinstance(self._read_base, PretrainedReader) and planned.origin.base_name and planned.unpacked
        return self._read_base.four_bit_sections(planned.origin.base_name, planned.unpacked, packing, experts)
