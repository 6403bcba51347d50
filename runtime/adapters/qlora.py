"""QLoRA: LoRA on layers that are quantised one at a time, as their weights are read."""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from shardplan.runtime.adapters.lora import LoraScheme
from shardplan.runtime.adapters.nf4 import Nf4Layer, quantize_layer
from shardplan.runtime.adapters.scheme import Read, Weights
from shardplan.runtime.tensors import TORCH_DTYPES
from shardplan.schemas.names import leaf_of, parent_of


def _packed(name: str, layer: Nf4Layer, read: Read) -> torch.Tensor:
    # The scales are centred on their mean over the whole matrix, so a rank cannot quantise only its own rows.
    return layer.pack(read(name))


class QLoraScheme(LoraScheme):
    def _layer(self, model: nn.Module, name: str) -> nn.Module:
        layer = model.get_submodule(name)
        return getattr(layer, "base_layer", layer)

    def attach(self, model: nn.Module) -> None:
        super().attach(model)
        for name in self.settings.quantized:
            quantize_layer(self._layer(model, name), TORCH_DTYPES[self.settings.quantized_from or "fp32"])

    def base_weight(self, model: nn.Module, module: str, read: Read) -> torch.Tensor:
        if isinstance(layer := self._layer(model, module), Nf4Layer):
            return layer.unpack(_packed(f"{module}.base_layer.packed", layer, read))
        return super().base_weight(model, module, read)

    def computed(self, model: nn.Module) -> dict[str, Callable[[Read], torch.Tensor]]:
        layers = {f"{name}.packed": layer for name, layer in model.named_modules() if isinstance(layer, Nf4Layer)}
        return {name: partial(_packed, name, layer) for name, layer in layers.items()} | super().computed(model)

    def merged(self, model: nn.Module, name: str, base: torch.Tensor, weights: Weights) -> torch.Tensor:
        """Merges into the dequantised values, because the adapter was trained on those."""
        if leaf_of(name) == "weight" and isinstance(layer := self._layer(model, parent_of(name)), Nf4Layer):
            base = layer.unpack(base)
        return super().merged(model, name, base, weights)
