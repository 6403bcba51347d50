"""The attention function that a model gets in place of its own. Each example sees only itself."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, assert_never

import torch
from torch import nn
from transformers import AttentionInterface, PreTrainedModel

from shardplan.runtime.compat.transformers import swap_attention
from shardplan.schemas.graph.probe import AttentionKernel
from shardplan.training.kernels import flex_attention, split_heads
from shardplan.training.kernels.attention_formula import AttentionTerms, attention_formula
from shardplan.training.kernels.example_attention import eager, efficient, sdpa
from shardplan.training.kernels.shared_prompts import RowExchange
from shardplan.training.kernels.strip_attention import split_into_strips, strip_attention
from shardplan.training.kernels.varlen_attention import Bounds, varlen_attention

_ATTRIBUTE = "shardplan_attention"
_INSIDE_GRAPH, _OUTSIDE_GRAPH = "shardplan_inside_graph", "shardplan_outside_graph"


def _attention_of_module(module: nn.Module, *tensors: Any, **options: Any) -> Any:
    """The entry in transformers' registry. The state is on each module, so models in one process share none."""
    return getattr(module, _ATTRIBUTE)(module, *tensors, **options)


_REGISTERED = {_INSIDE_GRAPH: _attention_of_module, _OUTSIDE_GRAPH: torch.compiler.disable(_attention_of_module)}


class PackedAttention:
    """One model's attention function. It stores the lengths, since not every model passes extra arguments on."""

    def __init__(self, kernel: AttentionKernel) -> None:
        self._kernel = kernel

    def begin(
        self, lengths: Sequence[int], device: torch.device, rows: int = 1, exchange: RowExchange | None = None
    ) -> None:
        """Each row has examples of these lengths. `exchange` is for context parallelism and shared prompts."""
        self._exchange = exchange
        self._lengths = list(lengths)
        all_lengths = self._lengths * rows
        self._strips = cache(partial(split_into_strips, self._lengths))
        self._block_mask = cache(partial(flex_attention.block_mask, all_lengths, device=device))
        if self._kernel == "varlen":
            self._bounds = Bounds.of(all_lengths, device)

    @contextmanager
    def used_by(self, model: PreTrainedModel) -> Iterator[None]:
        # Only `varlen` takes the lengths as tensors. With the others, a block would be compiled anew for each batch.
        name = _INSIDE_GRAPH if self._kernel == "varlen" and self._exchange is None else _OUTSIDE_GRAPH
        AttentionInterface.register(name, _REGISTERED[name])
        if vars(model).get(_ATTRIBUTE) is not self:
            for module in model.modules():
                vars(module)[_ATTRIBUTE] = self
        previous = swap_attention(model, name)
        try:
            yield
        finally:
            swap_attention(model, previous)

    def __call__(
        self,
        module: nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        **options: Any,
    ) -> tuple[torch.Tensor, None]:
        """From (rows, heads, tokens, head_dim) to (rows, tokens, heads, head_dim)."""
        if attention_mask is not None:
            raise ValueError("the model builds a mask of its own, which packing would not keep")
        query, key = query.to(value.dtype), key.to(value.dtype)
        terms = AttentionTerms.of(query, options)
        if self._exchange is None:
            own_formula = partial(eager, module, **options) if self._kernel == "eager" else None
            return self._attend(query, key, value, terms, own_formula), None
        return split_heads.attention(self._exchange, self._attend, query, key, value, terms), None

    def _attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        terms: AttentionTerms,
        own_formula: Callable[..., torch.Tensor] | None = None,
    ) -> torch.Tensor:
        """`own_formula` is the model's, which works only on all of its heads."""
        kernel = self._kernel
        attend: Callable[..., torch.Tensor]
        match kernel:
            case "varlen":
                return varlen_attention(query, key, value, self._bounds, terms)
            case "flex":
                return flex_attention.flex(query, key, value, self._block_mask(terms.window), terms)
            case "strips":
                return strip_attention(query, key, value, self._strips(terms.window), terms.scale)
            case "efficient":
                attend = partial(efficient, terms=terms)
            case "sdpa":
                attend = partial(sdpa, terms=terms)
            case "eager":
                attend = own_formula or partial(attention_formula, terms=terms)
            case _:
                assert_never(kernel)
        examples = zip(*(tensor.split(self._lengths, dim=2) for tensor in (query, key, value)), strict=True)
        return torch.cat([attend(*example) for example in examples], dim=1).to(value.dtype)
