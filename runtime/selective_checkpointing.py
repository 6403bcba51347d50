"""Checkpointing that keeps the results of a block's costly operators, and recomputes only the others.

Inside a compiled graph, torch's own selective checkpointing does that. Elsewhere `checkpoint` gets the two contexts
here, because torch's stop with an error when a kept result is changed in place, as LoRA and some models do.
"""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.autograd.graph import saved_tensors_hooks

from shardplan.runtime.compat.operators import is_wrapper, saved_tensor_hooks, written_arguments
from shardplan.runtime.compat.torch import TorchDispatchMode, fake_mode_depth, tree_leaves
from shardplan.runtime.costly_operators import ATTENTION, MATMULS, REDUCTIONS, Matrices, is_costly, name_of

Call = tuple[str, int]
"""An operator's name, and how often the block has called it before."""

# How a fused LoRA layer adds its update to the base layer's result.
_UPDATE = "aten::addmm_"
# Partial sums may be padded on their way to a reduction.
_PAD = "aten::constant_pad_nd"
_NUMBERED = {*MATMULS, *ATTENTION, *REDUCTIONS, _UPDATE}


@dataclass
class Kept:
    """What stands in for one call in the recomputation."""

    results: list[Any]
    """Empty for partial sums, if their reduction is kept. Nothing else reads them."""
    shape: torch.Size | None = None
    """Of a single result. None: the call returns a tuple."""
    dtype: torch.dtype | None = None
    is_reached: bool = False
    """The recomputation ends at the last tensor that autograd saves, so it never reaches a later call."""


class _Numbering(TorchDispatchMode):
    """Numbers the calls that may be kept, in the same way in the forward pass and in the recomputation."""

    supports_higher_order_operators = True

    def __init__(self, kept: dict[Call, Kept]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.kept = kept
        self._counts: Counter[str] = Counter()
        self._depth = fake_mode_depth()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or nothing inside would be compiled

    @abstractmethod
    def run(self, call: Call | None, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any: ...

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(is_wrapper, types)):
            return NotImplemented  # it comes back as operators on plain tensors
        name, call = name_of(func), None
        # The first time that DTensor meets an operator, it also runs that on fake tensors.
        if name in _NUMBERED and fake_mode_depth() == self._depth:
            call = name, self._counts[name]
            self._counts[name] += 1
        return self.run(call, func, args, kwargs or {})


class _Forward(_Numbering):
    """Fills `kept` with what `hold` makes of each result."""

    def __init__(self, matrices: Matrices, hold: Callable[[torch.Tensor], Any]) -> None:
        super().__init__({})
        self._matrices, self._hold = matrices, hold

    def _keep(self, call: Call, result: Any) -> None:
        if isinstance(result, torch.Tensor):
            self.kept[call] = Kept([self._hold(result)], result.shape, result.dtype)
        else:
            self.kept[call] = Kept([self._hold(each) if torch.is_tensor(each) else each for each in result])

    def drop_unreached(self) -> None:
        for call in [call for call, each in self.kept.items() if not each.is_reached]:
            del self.kept[call]


class EagerForward(_Forward):
    """Keeps the results themselves. One that the model then changes in place is recomputed after all."""

    def __init__(self, matrices: Matrices, hold: Callable[[torch.Tensor], Any]) -> None:
        super().__init__(matrices, hold)
        self._writers: WeakKeyDictionary[torch.UntypedStorage, list[Call]] = WeakKeyDictionary()

    @contextmanager
    def noting_saves(self) -> Iterator[None]:
        pack, unpack = saved_tensor_hooks()

        def noting_pack(tensor: torch.Tensor) -> Any:
            for each in self.kept.values():
                each.is_reached = True
            return pack(tensor)

        with saved_tensors_hooks(torch.compiler.disable(noting_pack), unpack):
            yield

    def _keep(self, call: Call, result: Any) -> None:
        super()._keep(call, result)
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            self._writers[tensor.untyped_storage()] = [call]

    def _forget(self, changed: object) -> None:
        for tensor in filter(torch.is_tensor, tree_leaves(changed)):
            for call in self._writers.pop(tensor.untyped_storage(), ()):
                self.kept.pop(call, None)

    def _follow(self, call: Call | None, name: str, source: torch.Tensor, result: torch.Tensor) -> bool:
        """Follows a kept product into an operator. Returns whether that needs no more than this."""
        writers = self._writers.get(source.untyped_storage(), [])
        product = self.kept.get(writers[0]) if writers else None
        if product is None or not product.results:
            return False
        if name == _PAD:
            self._writers[result.untyped_storage()] = writers
        elif call and name in REDUCTIONS:
            product.results = []
            self._keep(call, result)
            # If the sum is changed in place, the product must be recomputed with it.
            self._writers[result.untyped_storage()] += writers
        elif call and source.shape == product.shape:
            writers.append(call)
            self.kept[call] = Kept([])
        else:
            return False
        return True

    def run(self, call: Call | None, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result, name = operator(*args, **kwargs), name_of(operator)
        if name in (_UPDATE, _PAD, *REDUCTIONS) and self._follow(call, name, args[0], result):
            return result
        if written := written_arguments(operator, args, kwargs):
            self._forget(written)
        elif call and is_costly(self._matrices, operator, args, kwargs):
            self._keep(call, result)
        return result


class _CompiledForward(_Forward):
    """Keeps copies, since compiled code reuses its buffers unseen.

    It also saves only at the end of a graph, so the last product is taken to be the one that is not reached.
    """

    def run(self, call: Call | None, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        if call and is_costly(self._matrices, operator, args, kwargs):
            for each in self.kept.values():
                each.is_reached = True
            self._keep(call, result)
        return result


class _Recomputation(_Numbering):
    def __init__(self, kept: dict[Call, Kept], unpack: Callable[[Any], torch.Tensor]) -> None:
        super().__init__(kept)
        self._unpack = unpack

    def run(self, call: Call | None, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if call is None or (kept := self.kept.pop(call, None)) is None:
            return operator(*args, **kwargs)
        if call[0] == _UPDATE:
            return args[0]  # the kept product has the update already
        if not kept.results:
            return args[0].new_empty(kept.shape, dtype=kept.dtype)
        results = [self._unpack(each.value) if isinstance(each, _Held) else each for each in kept.results]
        if kept.shape is None:
            return tuple(results)
        return kwargs["out"].copy_(results[0]) if "out" in kwargs else results[0]


@dataclass
class _Held:
    value: Any


def contexts(matrices: Matrices, is_compiled: bool) -> tuple[AbstractContextManager[Any], AbstractContextManager[Any]]:
    """A `context_fn` for a checkpoint around a block. What it keeps goes through the hooks that are in force."""
    pack, unpack = saved_tensor_hooks()
    forward: _Forward
    if is_compiled:
        forward = _CompiledForward(matrices, lambda tensor: _Held(tensor.clone()))
    else:
        forward = EagerForward(matrices, lambda tensor: _Held(tensor.detach()))

    @contextmanager
    def keeping() -> Iterator[None]:
        with forward.noting_saves() if isinstance(forward, EagerForward) else nullcontext(), forward:
            yield
        forward.drop_unreached()
        for each in forward.kept.values():
            for held in each.results:
                if isinstance(held, _Held):
                    held.value = pack(held.value)

    return keeping(), _Recomputation(forward.kept, unpack)
