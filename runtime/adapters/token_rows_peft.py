"""Adds token rows to another adapter's peft form: as peft's trainable tokens, or inside whole matrices."""

import torch
from peft import LoraConfig, PromptTuningConfig

from shardplan.runtime.adapters.lora_peft import MAGNITUDE
from shardplan.runtime.adapters.peft_tensors import to_peft_tensors
from shardplan.runtime.adapters.scheme import PeftForm, Tensors, Weights
from shardplan.schemas.plan.adapters import (
    ResolvedTokenRows,
)


def _lora_without_effect_on(ids: torch.Tensor, module: str, matrix: torch.Tensor, tensors: Weights) -> Tensors:
    """The trained rows replace LoRA's result for their tokens, where peft would apply LoRA to them."""
    b, magnitude = f"{module}.lora_B.weight", f"{module}.{MAGNITUDE}"
    changed = {b: tensors[b].index_fill(0, ids, 0)}
    if magnitude in tensors:
        changed[magnitude] = tensors[magnitude].index_copy(0, ids, matrix[ids].float().norm(dim=1))
    return changed


def with_token_rows(form: PeftForm, rows: ResolvedTokenRows, weights: Weights, matrices: Weights) -> PeftForm:
    """`matrices` are those that `whole_matrices_for_peft` names, without the trained rows."""
    if not matrices:
        assert isinstance(form.config, LoraConfig)
        form.config.trainable_token_indices = {matrix.module: list(rows.ids) for matrix in rows.untied_matrices}
        return PeftForm(form.config, form.tensors | to_peft_tensors(rows, weights))
    tensors, ids = dict(form.tensors), torch.tensor(rows.ids)
    # A prompt's file has no common prefix, and peft holds the model one level higher.
    prefix = "base_model." if isinstance(form.config, PromptTuningConfig) else ""
    for matrix in rows.matrices:
        base = matrices[matrix.base_name]
        whole = base.index_copy(0, ids, weights[matrix.rows].to(base.dtype))
        is_adapted = f"{matrix.module}.lora_B.weight" in tensors
        if is_adapted:
            tensors |= _lora_without_effect_on(ids, matrix.module, whole, tensors)
        if matrix in rows.untied_matrices:
            layer = f"{matrix.module}.base_layer" if is_adapted else matrix.module
            tensors[f"{prefix}{layer}.weight"] = whole
    return PeftForm(form.config, tensors)
