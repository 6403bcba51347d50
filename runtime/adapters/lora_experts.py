"""LoRA on fused experts. A and B are stacked by expert like the base weights, so they are sharded the same way."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.functional import dropout, pad

from shardplan.runtime.compat.torch import parameter_table
from shardplan.runtime.compat.transformers import has_experts_interface
from shardplan.runtime.grouped_experts import ByExpert, GroupedExperts
from shardplan.runtime.tensors import on_meta
from shardplan.schemas.names import leaf_of
from shardplan.schemas.plan.adapters import ResolvedLora

# Grouped matmuls need rows of a multiple of 16 bytes.
_RANK_MULTIPLE = 8


def is_transposed(experts: nn.Module) -> bool:
    return bool(getattr(experts, "is_transposed", False))


def _update(
    experts: nn.Module, lora: ResolvedLora, adapted: Collection[str], name: str, rows: torch.Tensor, by_expert: ByExpert
) -> torch.Tensor | None:
    """What LoRA adds to the output of the matrix `name`, if it is adapted. The rows are sorted by expert."""
    if name not in adapted:
        return None
    a, b = getattr(experts, f"{name}_lora_A"), getattr(experts, f"{name}_lora_B")
    padding = -lora.rank % _RANK_MULTIPLE
    if padding:
        a, b = pad(a, (0, 0, 0, padding)), pad(b, (0, padding))
    input_rate = lora.dropout if lora.dropout_position == "pre" else 0.0
    output_rate = lora.dropout if lora.dropout_position == "post" else 0.0
    hidden = by_expert(dropout(rows, input_rate, experts.training), a)
    return dropout(by_expert(hidden * lora.scale, b), output_rate, experts.training)


def _with_merged_weights(
    experts: nn.Module, forward: Any, scale: float, adapted: Collection[str], *inputs: Any, **options: Any
) -> Any:
    """Runs a non-standard experts module on W + scale B A. That costs a copy of the weights, and of their gradient."""
    parameters = parameter_table(experts)
    originals = {name: parameters[name] for name in adapted}
    for name in adapted:
        a, b = getattr(experts, f"{name}_lora_A"), getattr(experts, f"{name}_lora_B")
        parameters[name] = torch.baddbmm(getattr(experts, name), b, a, alpha=scale)
    try:
        return forward(*inputs, **options)
    finally:
        parameters.update(originals)


def adapt_experts(experts: nn.Module, names: Sequence[str], lora: ResolvedLora) -> None:
    """`names` are the weights' in the model."""
    leaves = [leaf_of(name) for name in names]
    for name in leaves:
        weight = experts.get_parameter(name)
        count, outputs, inputs = (weight.mT if is_transposed(experts) else weight).shape
        experts.register_parameter(f"{name}_lora_A", on_meta(count, lora.rank, inputs))
        experts.register_parameter(f"{name}_lora_B", on_meta(count, outputs, lora.rank))
    if has_experts_interface(experts):
        owner = getattr(experts.forward, "__self__", None)
        grouped = owner if isinstance(owner, GroupedExperts) else GroupedExperts(experts)
        experts.forward = replace(grouped, update=partial(_update, experts, lora, leaves)).forward
    elif plain := [leaf_of(name) for name in names if name not in lora.quantized_experts]:
        # Quantised matrices add their own update.
        experts.forward = partial(_with_merged_weights, experts, experts.forward, lora.scale, plain)
