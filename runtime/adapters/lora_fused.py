"""A LoRA layer whose last matmul also adds the update. That saves peft's two passes over the layer's output."""

from collections.abc import Iterable
from types import MethodType
from typing import Any

import torch
from torch import nn

from shardplan.runtime.compat.torch import has_forward_hooks, reshape_without_view


def _forward(layer: Any, input: torch.Tensor, *more: Any, **options: Any) -> Any:
    if more or options or layer.disable_adapters or layer.merged:
        return type(layer).forward(layer, input, *more, **options)  # peft's own
    base, a, b = layer.base_layer, layer.lora_A["default"], layer.lora_B["default"]
    # Only torch's own layer is known to take flattened rows, and not to need its output again for the backward pass.
    is_plain = type(base).forward is nn.Linear.forward and "forward" not in vars(base) and not has_forward_hooks(base)
    rows: torch.Tensor
    if is_plain:
        rows = base(input.reshape(-1, a.in_features))
        add_product = rows.addmm_
    else:
        rows = base(input).reshape(-1, b.out_features)
        add_product = rows.addmm

    hidden = a(layer.lora_dropout["default"](input.to(a.weight.dtype))).reshape(len(rows), b.in_features)
    updated = add_product(hidden.to(rows.dtype), b.weight.T.to(rows.dtype), alpha=layer.scaling["default"])
    # Changing a true view in place, as some models do to a layer's output, would drop FSDP's hook.
    return reshape_without_view(updated, (*input.shape[:-1], b.out_features))


def fuse_lora(model: nn.Module, layers: Iterable[str]) -> None:
    for layer in map(model.get_submodule, layers):
        # Not a `partial`, which compiled code knows by its identity: each block would be compiled apart.
        layer.forward = MethodType(_forward, layer)
