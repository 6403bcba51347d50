"""Collectives along dim 0 that return their result. They run the same compiled and uncompiled."""

import torch
from torch.distributed.device_mesh import DeviceMesh

_FUNCTIONAL = torch.ops._c10d_functional


def group_name_of(mesh: DeviceMesh) -> str:
    return mesh.get_group().group_name


def all_gather(rows: torch.Tensor, ranks: int, group: str) -> torch.Tensor:
    gathered: torch.Tensor = _FUNCTIONAL.wait_tensor(
        _FUNCTIONAL.all_gather_into_tensor(rows.contiguous(), ranks, group)
    )
    return gathered


def reduce_scatter(rows: torch.Tensor, ranks: int, group: str) -> torch.Tensor:
    pending = _FUNCTIONAL.reduce_scatter_tensor(rows.contiguous(), "sum", ranks, group)
    summed: torch.Tensor = _FUNCTIONAL.wait_tensor(pending)
    return summed


def all_reduce(values: torch.Tensor, group: str) -> torch.Tensor:
    summed: torch.Tensor = _FUNCTIONAL.wait_tensor(_FUNCTIONAL.all_reduce(values.contiguous(), "sum", group))
    return summed
