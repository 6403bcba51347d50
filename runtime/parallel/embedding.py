"""An embedding that is sharded by vocabulary. torch's own makes a gradient for every rank's rows on each rank."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.functional import embedding
from torch.overrides import TorchFunctionMode

from shardplan.runtime.compat.collectives import all_reduce, group_name_of
from shardplan.runtime.grouped_experts import moved


def _look_up(ids: torch.Tensor, weight: DTensor, padding_idx: int | None = None, **options: Any) -> torch.Tensor:
    """Each rank looks up the ids that it has rows for, and the results are summed."""
    mesh, rows = weight.device_mesh, weight.to_local()
    first = mesh.get_local_rank() * len(rows)
    has_padding = padding_idx is not None and first <= padding_idx < first + len(rows)
    local_padding = padding_idx - first if padding_idx is not None and has_padding else None
    is_elsewhere = (ids < first) | (ids >= first + len(rows))
    # An id outside the vocabulary stays one, so that it raises as it does in one process.
    is_unknown = (ids < 0) | (ids >= len(weight))
    places = (ids - first).masked_fill(is_elsewhere, 0).masked_fill(is_unknown, len(rows))
    found = embedding(places, rows, local_padding, **options).masked_fill(is_elsewhere[..., None], 0)
    return moved(found, partial(all_reduce, group=group_name_of(mesh)), lambda gradient: gradient)


class _OwnRows(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        is_sharded_lookup = func is embedding and isinstance(args[1], DTensor)
        return (_look_up if is_sharded_lookup else func)(*args, **(kwargs or {}))


def look_up_own_rows(module: nn.Module) -> None:
    """Replaces only the lookup, so the module keeps whatever else it does, such as scaling."""
    plain = module.forward

    def forward(*inputs: Any, **options: Any) -> Any:
        with _OwnRows():
            return plain(*inputs, **options)

    module.forward = forward
