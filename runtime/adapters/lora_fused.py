"""LoRA's update, added by its last matmul. That saves peft's two passes over each layer's output."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import nn

from shardplan.schemas.plan.adapters import ResolvedAdapter, ResolvedLora


def _forward(layer: Any, input: torch.Tensor) -> torch.Tensor:
    a, b = layer.lora_A["default"], layer.lora_B["default"]
    result: torch.Tensor = layer.base_layer(input.reshape(-1, input.shape[-1]))
    hidden = a(layer.lora_dropout["default"](input.to(a.weight.dtype))).reshape(len(result), b.in_features)
    result.addmm_(hidden.to(result.dtype), b.weight.T.to(result.dtype), alpha=layer.scaling["default"])
    # As `linear` does it: a change in place to a true view would drop FSDP's hook.
    shaped: torch.Tensor = torch.ops.aten._unsafe_view(result, (*input.shape[:-1], result.shape[-1]))
    return shaped


def _is_unchanged(module: nn.Module, kind: type[nn.Module]) -> bool:
    return type(module).forward is kind.forward and "forward" not in vars(module) and not module._forward_hooks


def add_lora_in_place(model: nn.Module, adapters: Sequence[ResolvedAdapter]) -> None:
    """Call it after the tensor styles: a layer that they or an option changed keeps peft's forward pass."""
    names = (name for each in adapters if isinstance(each, ResolvedLora) and not each.dora for name in each.modules)
    for layer in map(model.get_submodule, names):
        parts = map(layer.get_submodule, ("base_layer", "lora_B.default"))
        if _is_unchanged(layer, LoraLinear) and all(_is_unchanged(part, nn.Linear) for part in parts):
            layer.forward = partial(_forward, layer)
