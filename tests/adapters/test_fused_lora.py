"""The fused forward pass of a LoRA layer against peft's own, on base layers that do more than a matmul."""

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from transformers.pytorch_utils import Conv1D

from shardplan.runtime.adapters.lora_fused import fuse_lora


class Gated(nn.Linear):
    def forward(self, hidden, gate=1.0):
        return super().forward(hidden) * gate


def with_own_forward(after):
    layer = nn.Linear(4, 6)
    layer.forward = lambda hidden: after(nn.Linear.forward(layer, hidden))
    return layer


def with_hook():
    layer = nn.Linear(4, 6)
    layer.register_forward_hook(lambda _, __, output: output.tanh().cumsum(1))
    return layer


@pytest.mark.parametrize("is_enabled", [True, False])
@pytest.mark.parametrize(
    ("make_base", "arguments"),
    [
        (lambda: nn.Linear(4, 6), ()),
        (lambda: Conv1D(6, 4), ()),
        (lambda: Gated(4, 6), (2.0,)),
        (lambda: with_own_forward(lambda output: output.cumsum(-2)), ()),
        (lambda: with_own_forward(torch.tanh), ()),
        (with_hook, ()),
    ],
    ids=["plain", "conv1d", "more-arguments", "mixes-tokens", "saves-its-output", "hooked"],
)
def test_outputs_and_gradients_are_those_of_peft(make_base, arguments, is_enabled):
    def run(is_fused):
        torch.manual_seed(0)
        model = nn.ModuleDict({"layer": make_base()})
        is_transposed = isinstance(model.layer, Conv1D)
        config = LoraConfig(r=2, target_modules=["layer"], init_lora_weights=False, fan_in_fan_out=is_transposed)
        inject_adapter_in_model(config, model)
        if is_fused:
            fuse_lora(model, ["layer"])
        model.layer.enable_adapters(is_enabled)
        hidden = torch.randn(2, 3, 4, requires_grad=True)
        output = model.layer(hidden, *arguments)
        output.sin().sum().backward()
        return output, hidden.grad, [each.grad for each in model.parameters()]

    torch.testing.assert_close(run(is_fused=True), run(is_fused=False))
