"""LoRA, built on peft's layers. `lora_layers.py` has the parts that peft lacks."""

from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

import torch
from peft import inject_adapter_in_model
from torch import nn

from shardplan.runtime.adapters import lora_peft
from shardplan.runtime.adapters.lora_experts import adapt_experts, is_transposed
from shardplan.runtime.adapters.lora_layers import SharedDropout, SplitB, add_position, drop_output
from shardplan.runtime.adapters.lora_peft import MAGNITUDE, factors, is_conv1d, lora_config
from shardplan.runtime.adapters.reading import Read
from shardplan.runtime.adapters.scheme import PeftForm, RuntimeScheme, Weights
from shardplan.schemas.names import leaf_of, parent_of
from shardplan.schemas.plan.adapters import ResolvedLora


class LoraScheme(RuntimeScheme[ResolvedLora]):
    def attach(self, model: nn.Module) -> None:
        lora = self.settings
        if lora.modules:
            inject_adapter_in_model(lora_config(model, lora), model, low_cpu_mem_usage=True)
        layers: dict[str, Any] = {name: model.get_submodule(name) for name in lora.modules}
        for fused in lora.split:
            layer = layers[fused.name]
            layer.lora_B["default"] = SplitB(lora.rank, layer.out_features, fused.widths)
        for name in lora.positioned:
            assert lora.position_strategy is not None
            layer = layers[name]
            add_position(layer, layer.lora_A["default"], layer.lora_B["default"], lora.rank, lora.position_strategy)
        if lora.dropout:
            self._place_dropout(layers)
        for experts, names in groupby(lora.experts, key=parent_of):
            adapt_experts(model.get_submodule(experts), list(names), lora)

    def _place_dropout(self, layers: dict[str, Any]) -> None:
        lora = self.settings
        if lora.dropout_position == "post":
            for layer in layers.values():
                layer.lora_output_dropout = nn.Dropout(lora.dropout)
                drop_output(layer.lora_B["default"], layer.lora_output_dropout)
            return
        for group in lora.same_input:
            dropout = SharedDropout(lora.dropout, len(group))
            for name in group:
                layers[name].lora_dropout["default"] = dropout

    def _adapted_rows(self, module: str, rows: torch.Tensor, weights: Weights) -> torch.Tensor:
        a, b = factors(self.settings, module, weights)
        return torch.addmm(rows.float(), b.to(rows.device), a.to(rows.device), alpha=self.settings.scale)

    def base_weight(self, model: nn.Module, module: str, read: Read) -> torch.Tensor:
        return read(f"{module}.base_layer.weight")

    def _row_norms(self, model: nn.Module, module: str, read: Read) -> torch.Tensor:
        """The initial value of DoRA's magnitude vector."""
        base = self.base_weight(model, module, read)
        transposed = is_conv1d(model.get_submodule(module))
        weights = {name: read(name) for name in (f"{module}.lora_A.default.weight", f"{module}.lora_B.default.weight")}
        norms: torch.Tensor = self._adapted_rows(module, base.T if transposed else base, weights).norm(dim=1)
        return norms

    def computed(self, model: nn.Module) -> dict[str, Callable[[Read], torch.Tensor]]:
        if not self.settings.dora:
            return {}
        return {
            f"{name}.{MAGNITUDE}.default.weight": partial(self._row_norms, model, name)
            for name in self.settings.modules
        }

    def to_peft(self, model: nn.Module, weights: Weights) -> PeftForm | None:
        return lora_peft.to_peft(model, self.settings, weights)

    def merged(self, model: nn.Module, name: str, base: torch.Tensor, weights: Weights) -> torch.Tensor:
        module = parent_of(name)
        if f"{name}_lora_A" in weights:
            a, b = weights[f"{name}_lora_A"], weights[f"{name}_lora_B"]
            pair = (a.mT, b.mT) if is_transposed(model.get_submodule(module)) else (b, a)
            return base.to(torch.float32, copy=True).baddbmm_(*pair, alpha=self.settings.scale)
        if leaf_of(name) != "weight" or f"{module}.lora_A.default.weight" not in weights:
            return base
        transposed = is_conv1d(model.get_submodule(module))
        rows = self._adapted_rows(module, base.T if transposed else base, weights)
        if self.settings.dora:
            rows *= (weights[f"{module}.{MAGNITUDE}.default.weight"] / rows.norm(dim=1))[:, None]
        return rows.T if transposed else rows
