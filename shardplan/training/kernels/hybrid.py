"""The convolutions and scans that a hybrid model gets in place of its own. Each example sees only itself."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, assert_never

import torch
from torch import nn

from shardplan.runtime.compat.hybrid_layers import Function, kernel_slots, slots_filled
from shardplan.schemas.graph.hybrid import HybridImplementation, HybridKernel
from shardplan.training.kernels import hybrid_fla, hybrid_reference, split_heads
from shardplan.training.kernels.shared_prompts import RowExchange

_STATE_ARGUMENTS = ("initial_state", "initial_states", "output_final_state", "return_final_states")
_ON_SPLIT_HEADS: dict[HybridKernel, Function] = {
    "convolution": split_heads.convolution,
    "gated_delta_rule": split_heads.delta_rule,
    "kimi_delta": split_heads.delta_rule,
    "mamba2_scan": split_heads.mamba2_scan,
}


def carries_state(options: Mapping[str, Any]) -> bool:
    """Whether a call takes or returns a recurrent state, as in generation."""
    states = map(options.get, _STATE_ARGUMENTS)
    return any(each is not None and each is not False for each in states)


class HybridKernels:
    """One model's kernels. It stores the lengths, since not every model passes extra arguments on."""

    def __init__(self, model: nn.Module, implementation: HybridImplementation) -> None:
        self._fla = hybrid_fla.load_fla() if implementation == "fla" else None
        if implementation == "fla" and self._fla is None:
            warnings.warn("fla is not installed, so the model needs more time and memory than planned", stacklevel=2)
        slots = kernel_slots(model)
        self._by_slot = {slot: self._replacement(slot.kernel, slot.reference) for slot in slots if slot.kernel}
        self.functions = {slot.kernel: function for slot, function in self._by_slot.items()}

    def begin(self, lengths: Sequence[int], device: torch.device, exchange: RowExchange | None = None) -> None:
        """The micro-batch is one row of examples of these lengths, or rows of one example each."""
        self._lengths, self._exchange = lengths, exchange
        self._bounds = hybrid_fla.bounds_of(lengths, device) if self._fla else {}

    def in_use(self) -> AbstractContextManager[None]:
        return slots_filled(self._by_slot)

    def _replacement(self, kernel: HybridKernel, reference: Function) -> Function:
        def run(*inputs: Any, **options: Any) -> Any:
            if carries_state(options):
                raise ValueError("the model carries a state between calls, which packing would not keep")
            on_whole_row = partial(self._run, kernel, reference)
            if self._exchange is None:
                return on_whole_row(*inputs, **options)
            return _ON_SPLIT_HEADS[kernel](self._exchange, on_whole_row, *inputs, **options)

        # Inside a block's graph, the lengths would have it compiled anew for each batch.
        outside_graph: Function = torch.compiler.disable(run)
        return outside_graph

    def _run(self, kernel: HybridKernel, reference: Function, *inputs: Any, **options: Any) -> Any:
        fla = self._fla
        match kernel:
            case "convolution":
                if fla and hybrid_fla.has_convolution(**options):
                    return hybrid_fla.convolution(fla.causal_conv1d, self._bounds, *inputs, **options)
                return hybrid_reference.convolution(reference, self._lengths, *inputs, **options)
            case "gated_delta_rule" | "kimi_delta":
                if fla:
                    chunked = fla.chunk_kda if kernel == "kimi_delta" else fla.chunk_gated_delta_rule
                    return hybrid_fla.delta_rule(chunked, self._bounds, *inputs, **options)
                return hybrid_reference.delta_rule(reference, self._lengths, *inputs, **options)
            case "mamba2_scan":
                if fla:
                    return hybrid_fla.mamba2_scan(fla.chunk_simple_gla, self._bounds, *inputs, **options)
                return hybrid_reference.mamba2_scan(reference, self._lengths, *inputs, **options)
            case _:
                assert_never(kernel)
