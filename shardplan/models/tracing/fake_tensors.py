"""Fake tensors, with just enough real values for a model's control flow to run as it would."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from shardplan.models.tracing.live_bytes import tensors_in
from shardplan.runtime.compat.torch import (
    GROUPED_MM,
    READ_SCALAR,
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    TorchDispatchMode,
    changes_an_input,
    fake_tensor_mode,
    unset_fake_temporarily,
)

aten = torch.ops.aten
_INDEX_DTYPES = (torch.int64, torch.int32, torch.bool)
_MOST_REAL_ELEMENTS = 2**23
_NEED_VALUES = (DataDependentOutputException, DynamicOutputShapeException)


class NeedsValuesError(Exception):
    """The model's shapes depend on values that fake tensors lack. Its cause says where."""


def _balanced_choice(like: torch.Tensor, options: int) -> torch.Tensor:
    """Top-k indices that use all options equally. One token's lie far apart, so that it reaches many ranks."""
    with unset_fake_temporarily():
        top_k = like.shape[-1]
        places = torch.arange(like.numel())
        token, choice = places // top_k, places % top_k
        stride = max(options // top_k, 1)
        return ((token + choice * stride) % options).view(like.shape).clone()


def _as_positions(indices: list[torch.Tensor | None]) -> list[torch.Tensor | None]:
    """A fake tensor cannot be indexed by a mask, even a real one."""
    positions: list[torch.Tensor | None] = []
    with unset_fake_temporarily():
        for index in indices:
            is_real_mask = index is not None and index.dtype == torch.bool and not isinstance(index, FakeTensor)
            positions += index.nonzero(as_tuple=True) if index is not None and is_real_mask else [index]
    return positions


def _grouped_mm(left: torch.Tensor, right: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """torch's own shape function takes only bf16. The real kernels also take fp32, with the same rule on strides."""
    for matrix in (left, right):
        if (stride := max(matrix.stride()[-2:]) * matrix.element_size()) % 16:
            raise RuntimeError(f"a grouped matmul needs strides of a multiple of 16 bytes, not {stride}")
    groups = (len(offsets),) if left.ndim == right.ndim == 2 else ()
    return left.new_empty((*groups, left.shape[-2], right.shape[-1]))


class _RealIndices(TorchDispatchMode):
    """Small integer tensors stay real, so positions, masks and token counts have values.

    Top-k picks the options round-robin, which is balanced routing. Any other scalar that is read is 1.
    """

    has_guessed_a_count = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(kind is not FakeTensor for kind in types):
            return NotImplemented
        if func is torch.ops.prim.device.default:
            return args[0].fake_device
        inputs = tensors_in((args, kwargs))
        if not any(isinstance(each, FakeTensor) or each.is_meta for each in inputs):
            return self._on_real_inputs(func, args, kwargs, inputs)
        if func is GROUPED_MM:
            return _grouped_mm(args[0], args[1], args[2] if len(args) > 2 else kwargs["offs"])
        if func in (aten.allclose.default, aten.equal.default):
            return True
        if func is aten.index.Tensor:
            args = (args[0], _as_positions(args[1]))
        try:
            result = func(*args, **kwargs)
        except DataDependentOutputException:
            if func is not READ_SCALAR:
                raise
            self.has_guessed_a_count |= args[0].dtype in (torch.int64, torch.int32)
            if args[0].dtype == torch.bool:
                return True
            return 1.0 if args[0].is_floating_point() else 1
        if func is aten.topk.default:
            dim = args[2] if len(args) > 2 else -1
            values, indices = result
            return values, _balanced_choice(indices, args[0].shape[dim])
        return result

    @staticmethod
    def _on_real_inputs(func: Any, args: Any, kwargs: Any, inputs: list[torch.Tensor]) -> Any:
        if func is torch.ops.c10d.alltoall_base_.default:
            with unset_fake_temporarily():
                args[0].copy_(args[1])  # balanced: every rank sends what this one does
        if not inputs or not (func.is_view or changes_an_input(func)) or inputs[0].is_floating_point():
            with suppress(*_NEED_VALUES):
                fake = func(*args, **kwargs)
                results = tensors_in(fake)
                if any(each.dtype not in _INDEX_DTYPES or each.numel() > _MOST_REAL_ELEMENTS for each in results):
                    return fake
        with unset_fake_temporarily():
            return func(*args, **kwargs)


@contextmanager
def dry_run() -> Iterator[None]:
    """Inside, floating-point tensors have shapes but no memory."""
    indices = _RealIndices()  # type: ignore[no-untyped-call]
    try:
        with fake_tensor_mode(), indices:
            yield
    except Exception as error:
        if indices.has_guessed_a_count or isinstance(error, _NEED_VALUES):
            raise NeedsValuesError from error
        raise
