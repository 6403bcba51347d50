"""Attention over a row of packed examples, in which each example sees only itself."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedModel

from shardplan.runtime.compat.transformers import eager_attention_of, swap_attention
from shardplan.schemas.plan.forward import AttentionKernel
from shardplan.training.kernels.strip_attention import Strip, split_into_strips, strip_attention

_NAME = "shardplan_packed"


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attention_of_module(module: nn.Module, *tensors: Any, **options: Any) -> Any:
    """The entry in transformers' registry. The state is on each module, so models in one process share none."""
    return vars(module)[_NAME](module, *tensors, **options)


def _visible(length: int, window: int | None, device: torch.device) -> torch.Tensor:
    causal = torch.ones(length, length, dtype=torch.bool, device=device).tril()
    return causal if window is None else causal.triu(1 - window)


def _sdpa(_: nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: Any) -> torch.Tensor:
    length, window = query.shape[2], options.get("sliding_window")
    mask = _visible(length, window, query.device) if window is not None and length > window else None
    return scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask=mask,
        is_causal=mask is None,
        dropout_p=options.get("dropout", 0.0),
        scale=options.get("scaling"),
        enable_gqa=query.shape[1] != key.shape[1],
    ).transpose(1, 2)


def _eager(
    module: nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: Any
) -> torch.Tensor:
    visible = _visible(query.shape[2], options.get("sliding_window"), query.device)
    mask = torch.zeros_like(visible, dtype=query.dtype).masked_fill(~visible, torch.finfo(query.dtype).min)
    return eager_attention_of(module)(module, query, key, value, mask[None, None], **options)[0]


class PackedAttention:
    """One model's attention function. It stores the lengths, since not every model passes extra arguments on."""

    def __init__(self, kernel: AttentionKernel) -> None:
        self._kernel = kernel
        self.begin((), torch.device("cpu"))

    def begin(self, lengths: Sequence[int], device: torch.device) -> None:
        self._lengths = list(lengths)
        self._strips_by_window: dict[int | None, list[Strip]] = {}
        if self._kernel == "varlen":
            self._starts = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)

    @contextmanager
    def used_by(self, model: PreTrainedModel) -> Iterator[None]:
        if vars(model).get(_NAME) is not self:
            AttentionInterface.register(_NAME, _attention_of_module)
            for module in model.modules():
                vars(module)[_NAME] = self
        previous = swap_attention(model, _NAME)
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
        """From (1, heads, tokens, head_dim) to (1, tokens, heads, head_dim)."""
        if attention_mask is not None:
            raise ValueError("the model builds a mask of its own, which packing would not keep")
        query, key = query.to(value.dtype), key.to(value.dtype)
        if self._kernel == "varlen":
            return self._varlen(query, key, value, options.get("scaling"), options.get("sliding_window")), None
        if self._kernel == "strips":
            strips = self._strips(options.get("sliding_window"))
            return strip_attention(query, key, value, strips, options.get("scaling")), None
        attend: Callable[..., torch.Tensor] = _eager if self._kernel == "eager" else _sdpa
        examples = zip(*(tensor.split(self._lengths, dim=2) for tensor in (query, key, value)), strict=True)
        return torch.cat([attend(module, *example, **options) for example in examples], dim=1).to(value.dtype), None

    def _strips(self, window: int | None) -> list[Strip]:
        if window not in self._strips_by_window:
            self._strips_by_window[window] = split_into_strips(self._lengths, window)
        return self._strips_by_window[window]

    def _varlen(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None, window: int | None
    ) -> torch.Tensor:
        from torch.nn.attention.varlen import varlen_attn

        # Key/value heads are repeated, because torch 2.11 has no `enable_gqa` here.
        groups = query.shape[1] // key.shape[1]
        longest = max(self._lengths)
        query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
        key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
        window_size = (-1 if window is None else window - 1, 0)
        output = varlen_attn(
            query.contiguous(),
            key,
            value,
            self._starts,
            self._starts,
            longest,
            longest,
            scale=scale,
            window_size=window_size,
        )
        assert isinstance(output, torch.Tensor)
        return output[None]
