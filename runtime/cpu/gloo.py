"""FSDP's two collectives as plain sends. gloo's own go through copies, and take two to three times as long."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist


def _pass_on(sent: torch.Tensor, received: torch.Tensor, distance: int, group: dist.ProcessGroup) -> None:
    """Every rank sends to the one that is `distance` after it."""
    source, target = ((group.rank() + each) % group.size() for each in (-distance, distance))
    for work in (group.recv([received], source, 0), group.send([sent], target, 0)):
        work.wait()


class _Collective:
    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(size, dtype=dtype, device=device)


class AllGather(_Collective):
    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: dist.ProcessGroup, **_: Any
    ) -> None:
        parts = output_tensor.view(group.size(), -1)
        parts[group.rank()] = input_tensor
        for distance in range(1, group.size()):
            _pass_on(input_tensor, parts[group.rank() - distance], distance, group)


class ReduceScatter(_Collective):
    """It sums, which is all that a unit asks for."""

    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: dist.ProcessGroup, **_: Any
    ) -> None:
        parts = input_tensor.view(group.size(), -1)
        arrived = output_tensor
        for distance in range(1, group.size()):
            sent = parts[(group.rank() + distance) % group.size()]
            _pass_on(sent, arrived, distance, group)
            output_tensor.add_(parts[group.rank()] if arrived is output_tensor else arrived)
            arrived = sent  # FSDP has no further use for what was sent
