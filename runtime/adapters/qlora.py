"""QLoRA: LoRA on layers and experts that are quantised one at a time, as their weights are read."""

from collections.abc import Callable
from functools import partial
from itertools import groupby

import torch
from torch import nn

from shardplan.runtime.adapters.lora import LoraScheme
from shardplan.runtime.adapters.packing import join_sections
from shardplan.runtime.adapters.quantized_experts import QuantizedExperts, quantize_experts
from shardplan.runtime.adapters.quantized_linear import QuantizedLinear, quantize_linear
from shardplan.runtime.adapters.reading import Read
from shardplan.runtime.adapters.scheme import Weights
from shardplan.runtime.bitsandbytes import bitsandbytes_kernels
from shardplan.runtime.tensors import TORCH_DTYPES
from shardplan.schemas.names import leaf_of, parent_of
from shardplan.schemas.plan.packing import packed_name


class QLoraScheme(LoraScheme):
    def _layer(self, model: nn.Module, name: str) -> nn.Module:
        layer = model.get_submodule(name)
        return getattr(layer, "base_layer", layer)

    def attach(self, model: nn.Module) -> None:
        lora = self.settings
        is_loaded = not any(parameter.is_meta for parameter in model.parameters())
        super().attach(model)
        if lora.prequantized and is_loaded:  # it has the checkpoint's values, which must not be rounded again
            return
        bitsandbytes_kernels()
        precision = TORCH_DTYPES[lora.quantized_from or "fp32"]
        for name in lora.quantized:
            quantize_linear(self._layer(model, name), lora, precision)
        for experts, names in groupby(lora.quantized_experts, key=parent_of):
            quantize_experts(model.get_submodule(experts), list(names), lora, precision)

    def _packed_linear(self, name: str, layer: QuantizedLinear, read: Read) -> torch.Tensor:
        # The scales are centred on their mean over the whole matrix, so a rank cannot quantise only its own rows.
        if not self.settings.prequantized:
            return layer.pack(read(name))
        (sections,) = read.stored_sections(name, layer.packing)
        return layer.laid_out(join_sections(sections, layer.packing).to(read.device))

    def _packed_experts(self, name: str, experts: QuantizedExperts, read: Read, chosen: range) -> torch.Tensor:
        leaf, live_name = leaf_of(name), packed_name(name)
        if not self.settings.prequantized:
            return experts.pack(leaf, read.experts(live_name, chosen), read.device)
        packing = experts.packings[leaf]
        packed = torch.empty(len(chosen), packing.size, dtype=torch.uint8)
        for row, sections in zip(packed, read.stored_sections(live_name, packing, chosen), strict=True):
            row.copy_(join_sections(sections, packing))
        return packed

    def base_weight(self, model: nn.Module, module: str, read: Read) -> torch.Tensor:
        if isinstance(layer := self._layer(model, module), QuantizedLinear):
            return layer.unpack(self._packed_linear(f"{module}.base_layer.packed", layer, read))
        return super().base_weight(model, module, read)

    def computed(self, model: nn.Module) -> dict[str, Callable[[Read], torch.Tensor]]:
        computed = super().computed(model)
        for name, layer in model.named_modules():
            if isinstance(layer, QuantizedLinear):
                computed[f"{name}.packed"] = partial(self._packed_linear, f"{name}.packed", layer)
        return computed

    def computed_by_expert(self, model: nn.Module) -> dict[str, Callable[[Read, range], torch.Tensor]]:
        computed: dict[str, Callable[[Read, range], torch.Tensor]] = {}
        for name in self.settings.quantized_experts:
            experts = model.get_submodule(parent_of(name))
            assert isinstance(experts, QuantizedExperts)
            computed[packed_name(name)] = partial(self._packed_experts, name, experts)
        return computed

    def merged(self, model: nn.Module, name: str, base: torch.Tensor, weights: Weights) -> torch.Tensor:
        """Merges into the dequantised values, because the adapter was trained on those."""
        module, leaf = self._layer(model, parent_of(name)), leaf_of(name)
        if isinstance(module, QuantizedLinear) and leaf == "weight":
            base = module.unpack(base)
        elif isinstance(module, QuantizedExperts) and leaf in module.packings:
            base = module.unpack(leaf, base)
        return super().merged(model, name, base, weights)
