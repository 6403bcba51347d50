"""IA3. peft's own layer would scale the queries of a fused projection, and does not support tensor parallelism."""

import torch
from peft import IA3Config
from torch import nn

from shardplan.runtime.adapters.lora_peft import is_conv1d, shortest_targets
from shardplan.runtime.adapters.peft_tensors import ia3_for_every_row, to_peft_tensors
from shardplan.runtime.adapters.scheme import PeftForm, RuntimeScheme, Weights
from shardplan.runtime.tensors import local_shard, on_meta
from shardplan.schemas.names import leaf_of, parent_of
from shardplan.schemas.plan.adapters import ResolvedIa3, Scaled


class _Scale(nn.Module):
    def __init__(self, layer: Scaled) -> None:
        super().__init__()
        self.weight = on_meta(layer.width * layer.repeats)
        self._layer = layer

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden * ia3_for_every_row(local_shard(self.weight), self._layer)


class Ia3Scheme(RuntimeScheme[ResolvedIa3]):
    def attach(self, model: nn.Module) -> None:
        for scaled in self.settings.layers:
            layer = model.get_submodule(scaled.name)
            layer.ia3 = _Scale(scaled)
            if scaled.side == "inputs":
                layer.register_forward_pre_hook(lambda layer, inputs: (layer.ia3(inputs[0]), *inputs[1:]))
            else:
                layer.register_forward_hook(lambda layer, _, output: layer.ia3(output))

    def to_peft(self, model: nn.Module, weights: Weights) -> PeftForm:
        layers = self.settings.layers
        targets = shortest_targets(model, [layer.name for layer in layers])
        on_inputs = {name for layer in layers if layer.side == "inputs" for name in (layer.name, leaf_of(layer.name))}
        config = IA3Config(
            target_modules=targets,
            feedforward_modules=[name for name in targets if name in on_inputs],
            fan_in_fan_out=any(is_conv1d(model.get_submodule(layer.name)) for layer in layers),
        )
        return PeftForm(config, to_peft_tensors(self.settings, weights))

    def merged(self, model: nn.Module, name: str, base: torch.Tensor, weights: Weights) -> torch.Tensor:
        layer = next((each for each in self.settings.layers if each.name == parent_of(name)), None)
        if layer is None or (base.ndim == 1 and layer.side == "inputs"):
            return base
        vector = ia3_for_every_row(weights[f"{layer.name}.ia3.weight"], layer)
        side_of_rows = "inputs" if is_conv1d(model.get_submodule(layer.name)) else "outputs"
        is_on_rows = base.ndim == 2 and layer.side == side_of_rows
        return base * (vector[:, None] if is_on_rows else vector)
