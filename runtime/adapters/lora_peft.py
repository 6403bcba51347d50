"""Converts LoRA's settings and weights to peft's format."""

import re
from collections.abc import Sequence

import torch
from peft import LoraConfig
from torch import nn
from transformers import Conv1D, PreTrainedModel

from shardplan.runtime.adapters.lora_layers import block_diagonal
from shardplan.runtime.adapters.peft_tensors import to_peft_tensors
from shardplan.runtime.adapters.positions import stored_position
from shardplan.runtime.adapters.quantized_experts import QuantizedExperts
from shardplan.runtime.adapters.scheme import PeftForm, Weights
from shardplan.schemas.names import leaf_of
from shardplan.schemas.plan.adapters import ResolvedLora

MAGNITUDE = "lora_magnitude_vector"


def is_conv1d(layer: nn.Module) -> bool:
    """Whether it is transformers' `Conv1D`, a linear layer whose weight is stored as (inputs, outputs)."""
    return isinstance(getattr(layer, "base_layer", layer), Conv1D)


def shortest_targets(model: nn.Module, modules: Sequence[str]) -> list[str]:
    """peft's `target_modules`: leaf names if they select the same modules, or else full names."""
    leaves = {leaf_of(name) for name in modules}
    selected = {name for name, _ in model.named_modules() if leaf_of(name) in leaves}
    # peft also matches a leaf name to the fused expert weights that replaced the layers of that name.
    has_fused_experts = any(parameter.ndim == 3 for parameter in model.parameters())
    has_fused_experts |= any(isinstance(module, QuantizedExperts) for module in model.modules())
    # With leaf names, loading onto a composite model's text half would find the layers and skip their weights.
    is_composite = isinstance(model, PreTrainedModel) and model.config.get_text_config() is not model.config
    if has_fused_experts or is_composite or selected != set(modules):
        return sorted(modules)
    return sorted(leaves)


def _int_if_possible(number: float) -> int:
    return int(number) if float(number).is_integer() else number  # type: ignore[return-value]


def lora_config(model: nn.Module, lora: ResolvedLora) -> LoraConfig:
    """A fused layer with an A and a B for each part becomes one pair of a higher rank, with the same scale."""
    parts = {re.escape(layer.name): len(layer.widths) for layer in lora.split}
    growth = 0.5 if lora.rslora else 1
    return LoraConfig(
        r=lora.rank,
        lora_alpha=_int_if_possible(lora.alpha),
        lora_dropout=lora.dropout if lora.dropout_position == "pre" else 0.0,
        target_modules=shortest_targets(model, lora.modules),
        fan_in_fan_out=any(is_conv1d(model.get_submodule(name)) for name in lora.modules),
        use_rslora=lora.rslora,
        use_dora=lora.dora,
        rank_pattern={name: lora.rank * count for name, count in parts.items()},
        alpha_pattern={name: _int_if_possible(lora.alpha * count**growth) for name, count in parts.items()},
    )


def factors(lora: ResolvedLora, module: str, weights: Weights) -> tuple[torch.Tensor, torch.Tensor]:
    """A and B, such that the update is B A."""
    a, b = weights[f"{module}.lora_A.default.weight"], weights[f"{module}.lora_B.default.weight"]
    widths = next((layer.widths for layer in lora.split if layer.name == module), None)
    return a, block_diagonal(b, widths) if widths else b


def _bias(lora: ResolvedLora, module: str, weights: Weights) -> torch.Tensor:
    """The constant that a position vector adds to LoRA's output. LoRA is linear, so every strategy gives one."""
    a, b = factors(lora, module, weights)
    if lora.position_strategy is None or module not in lora.positioned:
        return b.new_zeros(len(b))
    position = stored_position(f"{module}.lora_position", lora.position_strategy, weights)
    if lora.position_strategy == "biasadd":
        return position
    if lora.position_strategy == "add":
        return b @ (a @ position)
    return b @ (weights[f"{module}.lora_position.columns.weight"] @ position)


def to_peft(model: nn.Module, lora: ResolvedLora, weights: Weights) -> PeftForm | None:
    if lora.experts and lora.positioned:  # peft has no bias for experts, and one setting for all layers
        return None
    tensors = to_peft_tensors(lora, weights)
    if lora.positioned:
        tensors |= {f"{module}.lora_B.bias": _bias(lora, module, weights) for module in lora.modules}
    config = lora_config(model, lora)
    config.lora_bias = bool(lora.positioned)
    if lora.experts:
        config.target_parameters = list(lora.experts)
        config.lora_dropout = 0.0
    return PeftForm(config, tensors)
