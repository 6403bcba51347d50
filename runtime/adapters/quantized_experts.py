"""Fused experts whose matrices are stored quantised, each expert's apart, so that no layout changes a value."""

from collections.abc import Sequence
from functools import cache
from typing import cast

import torch
from torch import nn

from shardplan.runtime.adapters.packed_matrices import PackedMatrices
from shardplan.runtime.adapters.packing import pack, unpack
from shardplan.runtime.compat.transformers import has_experts_interface
from shardplan.schemas.names import leaf_of
from shardplan.schemas.plan.adapters import ResolvedLora
from shardplan.schemas.plan.packing import Packing, packed_name


class QuantizedExperts(nn.Module):
    """A mixin for modules of fused experts. Under a quantised weight's name, it has `PackedMatrices`."""

    packings: dict[str, Packing]
    """By the weight's name in this module."""
    lora_scales: dict[str, float]
    """For the weights whose LoRA update is not added by the module's forward pass."""
    rounded_to: torch.dtype
    compute_dtype: torch.dtype

    def pack(self, name: str, weights: torch.Tensor, device: torch.device) -> torch.Tensor:
        """Takes any number of experts. The device has one of them at full width at a time."""
        packing = self.packings[name]
        packed = torch.empty(len(weights), packing.size, dtype=torch.uint8, device=device)
        for row, matrix in zip(packed, weights, strict=True):
            row.copy_(pack(matrix.to(device, self.rounded_to), packing, same_on_any_threads=True))
        return packed

    def unpack(self, name: str, packed: torch.Tensor) -> torch.Tensor:
        return unpack(packed, self.packings[name], self.compute_dtype)


def _matrices(experts: QuantizedExperts, name: str) -> PackedMatrices:
    factors = None
    if name in experts.lora_scales:
        factors = getattr(experts, f"{name}_lora_B") * experts.lora_scales[name], getattr(experts, f"{name}_lora_A")
    return PackedMatrices(getattr(experts, packed_name(name)), experts.packings[name], experts.compute_dtype, factors)


@cache
def _quantized_class(plain: type, names: tuple[str, ...]) -> type:
    """One class for all such modules, or each block would be compiled apart."""

    def reader(name: str) -> property:
        return property(lambda experts: _matrices(experts, name))

    return type(f"Quantized{plain.__name__}", (plain, QuantizedExperts), {name: reader(name) for name in names})


def quantize_experts(experts: nn.Module, names: Sequence[str], lora: ResolvedLora, precision: torch.dtype) -> None:
    """In place. `names` are the weights' in the model. On the meta device, the packed bytes are filled in later."""
    weights = {leaf_of(name): experts.get_parameter(leaf_of(name)).detach() for name in names}
    for leaf in weights:
        delattr(experts, leaf)
    is_standard = has_experts_interface(experts)
    experts.__class__ = _quantized_class(cast(type, type(experts)), tuple(weights))
    assert isinstance(experts, QuantizedExperts)
    experts.packings = {leaf: lora.expert_packing(*weight.shape[1:]) for leaf, weight in weights.items()}
    experts.lora_scales = {leaf_of(name): lora.scale for name in names if name in lora.experts and not is_standard}
    experts.rounded_to = precision
    for leaf, weight in weights.items():
        experts.compute_dtype = precision if weight.is_meta else weight.dtype
        if weight.is_meta:
            packed = weight.new_empty(len(weight), experts.packings[leaf].size, dtype=torch.uint8)
        else:
            packed = experts.pack(leaf, weight, weight.device)
        experts.register_parameter(packed_name(leaf), nn.Parameter(packed, requires_grad=False))
    if not is_standard:
        # The model's own code takes `PackedMatrices` for a tensor, which a compiled graph cannot.
        experts.forward = torch.compiler.disable(experts.forward)
