"""Records when each tensor of one forward and backward pass is allocated and freed, and which module made it."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn

from shardplan.models.tracing.live_bytes import LiveBytes, storage_key, tensors_in
from shardplan.runtime.compat.torch import next_node_number, node_number, running_autograd_node
from shardplan.schemas.names import enclosing

NEVER = 2**62
Growth = Literal["linear", "scores", "weight", "logits"]


@dataclass
class Allocation:
    size: int
    growth: Growth
    module: str
    part: str
    """The module whose tensor or expert parallelism would split this tensor. Empty if there is none."""
    allocated_at: int
    freed_at: int = NEVER


@dataclass(frozen=True)
class SplitPoints:
    """Where the activations that a mesh would divide start and end."""

    colwise: Mapping[str, str]
    """The linear layers whose outputs are split, each with its parent."""
    rowwise: Mapping[str, str]
    """The linear layers whose inputs are split, each with its parent."""
    linears: frozenset[str]
    experts: frozenset[str]


def _dims(tensor: torch.Tensor) -> tuple[int, ...]:
    return tuple(sorted(size for size in tensor.shape if size > 1))


class Timeline(LiveBytes):
    """Time counts allocations and frees. `tokens` divides no dim of a weight, so shapes tell activations apart."""

    def __init__(
        self, weights: list[torch.Tensor], split_points: SplitPoints, tokens: int, head: str | None, vocabulary: int
    ) -> None:
        super().__init__()
        self.allocations: list[Allocation] = []
        self.inputs: dict[str, Allocation] = {}
        """Each module's first input, in the order of their first calls."""
        self.now = 0
        self.backward_from = NEVER
        self._split_points = split_points
        self._tokens = tokens
        self._head = head
        self._vocabulary = vocabulary
        self._weights = {storage_key(weight) for weight in weights}
        self._weight_dims = {_dims(weight) for weight in weights}
        self._alive: dict[int, Allocation] = {}
        self._stack = [""]
        # Autograd numbers its nodes as it makes them, which tells whose backward pass is running.
        self._node_numbers, self._node_modules = [-1], [""]

    def watch(self, name: str, module: nn.Module) -> list[torch.utils.hooks.RemovableHandle]:
        def enter(_: nn.Module, args: object, kwargs: object) -> None:
            for first in tensors_in((args, kwargs))[:1]:
                if allocation := self._alive.get(storage_key(first)):
                    self.inputs.setdefault(name, allocation)
            self._move_to([*self._stack, name])

        return [
            module.register_forward_pre_hook(enter, with_kwargs=True),
            module.register_forward_hook(lambda *_: self._move_to(self._stack[:-1])),
        ]

    def allocation_of(self, tensor: torch.Tensor) -> Allocation | None:
        return self._alive.get(storage_key(tensor))

    def _move_to(self, stack: list[str]) -> None:
        self._stack = stack
        self._node_numbers.append(next_node_number())
        self._node_modules.append(stack[-1])

    def start_backward(self) -> None:
        self.backward_from = self.now
        # A scan keeps a state for each token, which may have the shape of a weight.
        alike = Counter((each.module, each.size) for each in self.allocations if each.growth == "weight")
        for allocation in (each for each in self.allocations if alike[each.module, each.size] >= self._tokens):
            allocation.growth = "linear"

    def _module(self) -> str:
        node = running_autograd_node()
        if node is not None and "AccumulateGrad" in node.name():
            return self.allocations[-1].module
        if node is None:
            return self._stack[-1]
        return self._node_modules[bisect_right(self._node_numbers, node_number(node)) - 1]

    def _growth(self, tensor: torch.Tensor, module: str) -> Growth:
        if _dims(tensor) in self._weight_dims:
            return "weight"
        if tensor.shape[-1:] == (self._vocabulary,) and module in (self._head, ""):
            return "logits"
        # Attention sinks add a column.
        token_dims = [size for size in tensor.shape if size in (self._tokens, self._tokens + 1)]
        return "scores" if len(token_dims) > 1 else "linear"

    def _part(self, module: str, growth: Growth, inputs: list[torch.Tensor]) -> str:
        split_points = self._split_points
        if split_points.experts and (experts := enclosing(module, split_points.experts)):
            return experts
        if module in split_points.linears and growth == "weight":
            return split_points.colwise.get(module) or split_points.rowwise.get(module, "")
        if module in split_points.linears:
            # A colwise layer's output is split, and so is the gradient of a rowwise layer's input.
            is_forward = self.now < self.backward_from
            return (split_points.colwise if is_forward else split_points.rowwise).get(module, "")
        for tensor in inputs:
            source = self._alive.get(storage_key(tensor))
            if source and source.part and source.part not in split_points.experts:
                return source.part
        return ""

    def computed(self, arguments: object, results: list[torch.Tensor]) -> None:
        for tensor in results:
            if (key := storage_key(tensor)) not in self._weights and self.add(tensor):
                module = self._module()
                growth = self._growth(tensor, module)
                part = self._part(module, growth, tensors_in(arguments))
                self._alive[key] = Allocation(tensor.untyped_storage().nbytes(), growth, module, part, self.now)
                self.allocations.append(self._alive[key])
                self.now += 1

    def freed(self, key: int) -> None:
        super().freed(key)
        self._alive.pop(key).freed_at = self.now
        self.now += 1
