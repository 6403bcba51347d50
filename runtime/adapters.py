"""Attaches adapters through peft, and saves them as peft does."""

from collections.abc import Mapping, Sequence
from copy import copy
from pathlib import Path

import torch
from peft import LoraConfig, inject_adapter_in_model
from safetensors.torch import save_file
from torch import nn

from shardplan.schemas.adapters import ResolvedAdapter, ResolvedLora
from shardplan.schemas.names import leaf_of


def _shortest_targets(model: nn.Module, modules: Sequence[str]) -> set[str]:
    """Plain leaf names, where they select the same modules."""
    leaves = {leaf_of(name) for name in modules}
    selected = {name for name, _ in model.named_modules() if leaf_of(name) in leaves}
    # peft also takes a leaf name for the fused expert weights that used to go by it.
    has_fused_experts = any(parameter.ndim == 3 for parameter in model.parameters())
    return leaves if selected == set(modules) and not has_fused_experts else set(modules)


def _lora_config(model: nn.Module, lora: ResolvedLora) -> LoraConfig:
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=int(lora.alpha) if lora.alpha.is_integer() else lora.alpha,  # type: ignore[arg-type]
        lora_dropout=lora.dropout,
        target_modules=sorted(_shortest_targets(model, lora.modules)),
        fan_in_fan_out=not isinstance(model.get_submodule(lora.modules[0]), nn.Linear),
    )


def attach_adapters(model: nn.Module, adapters: Sequence[ResolvedAdapter]) -> None:
    """The new weights are left on the meta device."""
    for adapter in adapters:
        config = _lora_config(model, adapter)
        targets = copy(config.target_modules)
        inject_adapter_in_model(config, model, low_cpu_mem_usage=True)
        config.target_modules = targets  # peft shortens them, to names that it would read differently


def save_adapters(
    model: nn.Module, weights: Mapping[str, torch.Tensor], base_model: str, revision: str | None, folder: Path
) -> None:
    (config,) = vars(model)["peft_config"].values()
    config.base_model_name_or_path, config.revision, config.inference_mode = base_model, revision, True
    config.save_pretrained(str(folder))
    stored = {f"base_model.model.{name.replace('.default.', '.')}": weight for name, weight in weights.items()}
    save_file(stored, folder / "adapter_model.safetensors", metadata={"format": "pt"})
