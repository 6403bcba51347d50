"""A LoRA layer whose last matmul also adds the update. That saves peft's two passes over the layer's output."""

from collections.abc import Iterable
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.nn.functional import linear

from shardplan.runtime.compat.torch import has_forward_hooks, reshape_without_view


@torch.library.custom_op("shardplan::lora_linear", mutates_args=())
def _lora_linear(
    rows: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    hidden: torch.Tensor,
    b: torch.Tensor,
    scale: float,
) -> torch.Tensor:
    """One node of a compiled graph. The compiler would copy the base layer's output before adding to it."""
    return linear(rows, weight, bias).addmm_(hidden, b.T, alpha=scale)


@_lora_linear.register_fake
def _output_shape(rows: torch.Tensor, weight: torch.Tensor, *_: object) -> torch.Tensor:
    return rows.new_empty(rows.shape[0], weight.shape[0])


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    rows, weight, _, hidden, b, ctx.scale = inputs
    ctx.save_for_backward(rows, weight, hidden, b)


def _gradients(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    """The compiler removes those that nothing needs."""
    rows, weight, hidden, b = ctx.saved_tensors
    grad_bias = upstream.sum(dim=0) if ctx.needs_input_grad[2] else None
    grad_hidden, grad_b = upstream @ b * ctx.scale, upstream.T @ hidden * ctx.scale
    return upstream @ weight, upstream.T @ rows, grad_bias, grad_hidden, grad_b, None


_lora_linear.register_autograd(_gradients, setup_context=_save_inputs)


def _hidden(layer: Any, input: torch.Tensor) -> torch.Tensor:
    a = layer.lora_A["default"]
    hidden: torch.Tensor = a(layer.lora_dropout["default"](input.to(a.weight.dtype)))
    return hidden.reshape(-1, a.out_features)


def _forward(layer: Any, input: torch.Tensor, *more: Any, **options: Any) -> Any:
    if more or options or layer.disable_adapters or layer.merged:
        return type(layer).forward(layer, input, *more, **options)  # peft's own
    base, a, b = layer.base_layer, layer.lora_A["default"], layer.lora_B["default"]
    # Only torch's own layer is known to take flattened rows, and not to need its output again for the backward pass.
    is_plain = type(base).forward is nn.Linear.forward and "forward" not in vars(base) and not has_forward_hooks(base)
    scale, shape = layer.scaling["default"], (*input.shape[:-1], b.out_features)
    rows: torch.Tensor
    if is_plain and torch.compiler.is_compiling() and input.dtype == base.weight.dtype:
        factors = _hidden(layer, input).to(input.dtype), b.weight.to(input.dtype)
        rows = _lora_linear(input.reshape(-1, a.in_features), base.weight, base.bias, *factors, scale)
        return reshape_without_view(rows, shape)
    if is_plain:
        rows = base(input.reshape(-1, a.in_features))
        add_product = rows.addmm_
    else:
        rows = base(input).reshape(-1, b.out_features)
        add_product = rows.addmm

    updated = add_product(_hidden(layer, input).to(rows.dtype), b.weight.T.to(rows.dtype), alpha=scale)
    # Changing a true view in place, as some models do to a layer's output, would drop FSDP's hook.
    return reshape_without_view(updated, shape)


def fuse_lora(model: nn.Module, layers: Iterable[str]) -> None:
    for layer in map(model.get_submodule, layers):
        # Not a `partial`, which compiled code knows by its identity: each block would be compiled apart.
        layer.forward = MethodType(_forward, layer)
