"""A reduce-scatter for gloo, whose own is an all-reduce of a copy and takes three times as long."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist


class ExchangeAndSum:
    """As `FSDPModule.set_custom_reduce_scatter` takes it. Units only ever sum."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: dist.ProcessGroup, **_: Any
    ) -> None:
        arrived = torch.empty_like(input_tensor)
        dist.all_to_all_single(arrived, input_tensor, group=group)
        first, second, *rest = arrived.chunk(group.size())
        torch.add(first, second, out=output_tensor)
        for part in rest:
            output_tensor.add_(part)
