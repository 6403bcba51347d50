"""Counts the bytes of the tensors that are alive, real or fake."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self
from unittest.mock import patch

import torch
from torch.distributed.tensor import DTensor

from shardplan.runtime.compat.torch import (
    WAIT_FOR_COLLECTIVE,
    TorchDispatchMode,
    fake_mode_depth,
    storage_id,
    tree_leaves,
)


def tensors_in(value: object) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def storage_key(tensor: torch.Tensor) -> int:
    return storage_id(tensor.untyped_storage())


class LiveBytes(TorchDispatchMode):
    """Counts each tensor that an operator returns. Memory that a kernel uses internally is not counted."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.live = self.peak = 0
        self._sizes: dict[int, int] = {}
        self._undo = ExitStack()
        self._depth = 0

    def __enter__(self) -> Self:
        self._depth = fake_mode_depth()
        # FSDP frees and refills its gathered weights this way, which no operator shows.
        self._undo.enter_context(patch.object(torch.UntypedStorage, "resize_", self._watched_resize()))
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *raised: Any) -> None:
        super().__exit__(*raised)  # type: ignore[no-untyped-call]
        self._undo.close()

    def _watched_resize(self) -> Callable[[torch.UntypedStorage, int], None]:
        resize = torch.UntypedStorage.resize_

        def watched(storage: torch.UntypedStorage, size: int) -> None:
            resize(storage, size)
            if storage_id(storage) in self._sizes:
                self._set(storage_id(storage), size)

        return watched

    def _set(self, key: int, size: int) -> None:
        self.live += size - self._sizes.get(key, 0)
        self._sizes[key] = size
        self.peak = max(self.peak, self.live)

    def add(self, tensor: torch.Tensor) -> bool:
        """Counts the tensor's storage. Returns whether it was not counted before."""
        storage = tensor.untyped_storage()
        if storage_id(storage) in self._sizes or tensor.is_meta:
            return False
        self._set(storage_id(storage), storage.nbytes())
        weakref.finalize(storage, self.freed, storage_id(storage)).atexit = False
        return True

    def freed(self, key: int) -> None:
        self.live -= self._sizes.pop(key)

    def computed(self, arguments: object, results: list[torch.Tensor]) -> None:
        for tensor in results:
            self.add(tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, DTensor) or kind.__name__ == "AsyncCollectiveTensor" for kind in types):
            return NotImplemented  # it comes back as operators on plain tensors
        # A real wait returns its argument, where a fake one would return a copy.
        result = args[0] if func is WAIT_FOR_COLLECTIVE and self._depth else func(*args, **(kwargs or {}))
        # DTensor works out shapes by entering a fake mode of its own, and those tensors never exist.
        if fake_mode_depth() == self._depth and (results := tensors_in(result)):
            self.computed(args, [each for each in results if not hasattr(each, "__tensor_flatten__")])
        return result
