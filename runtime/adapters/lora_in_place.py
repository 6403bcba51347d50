"""LoRA's update, added by its last matmul. That saves peft's two passes over each layer's output."""

from functools import partial
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import nn


def _forward(layer: Any, input: torch.Tensor) -> torch.Tensor:
    a, b = layer.lora_A["default"], layer.lora_B["default"]
    result: torch.Tensor = layer.base_layer(input.reshape(-1, input.shape[-1]))
    hidden = a(layer.lora_dropout["default"](input.to(a.weight.dtype))).reshape(len(result), b.in_features)
    result.addmm_(hidden.to(result.dtype), b.weight.T.to(result.dtype), alpha=layer.scaling["default"])
    return result.view(*input.shape[:-1], result.shape[-1])


def _is_plain(linear: nn.Module) -> bool:
    return type(linear).forward is nn.Linear.forward and "forward" not in vars(linear) and not linear._forward_hooks


def add_lora_in_place(model: nn.Module) -> None:
    """Call it after the tensor styles: a layer that they or an option changed keeps peft's forward pass."""
    for layer in model.modules():
        is_lora = type(layer) is LoraLinear and not layer.lora_variant
        if is_lora and all(map(_is_plain, (layer.get_submodule("base_layer"), layer.get_submodule("lora_B.default")))):
            layer.forward = partial(_forward, layer)
