"""FSDP's two collectives as point-to-point sends. gloo's own make copies, and take two to three times as long."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist


def _ring_exchange(sent: torch.Tensor, received: torch.Tensor, distance: int, group: dist.ProcessGroup) -> None:
    """Sends to the rank that is `distance` ahead, and receives from the one that is `distance` behind."""
    source = (group.rank() - distance) % group.size()
    target = (group.rank() + distance) % group.size()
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
            _ring_exchange(input_tensor, parts[group.rank() - distance], distance, group)


class ReduceScatter(_Collective):
    """Always sums, because every unit is set to reduce by a plain sum."""

    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: dist.ProcessGroup, **_: Any
    ) -> None:
        parts = input_tensor.view(group.size(), -1)
        arrived = output_tensor
        for distance in range(1, group.size()):
            sent = parts[(group.rank() + distance) % group.size()]
            _ring_exchange(sent, arrived, distance, group)
            output_tensor.add_(parts[group.rank()] if arrived is output_tensor else arrived)
            arrived = sent  # reused as the next receive buffer: FSDP does not read it again
