"""Runs the model's own initialisers while its large weights are still on the meta device.

That fills the buffers that no checkpoint stores, such as rotary frequencies, and records each weight's distribution.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from shardplan.runtime.compat.torch import TorchDispatchMode, storage_id
from shardplan.runtime.compat.transformers import run_initializers, stays_fp32
from shardplan.runtime.tensors import names_by_parameter, set_tensor
from shardplan.runtime.weights.random_init import seeded
from shardplan.schemas.origins import Constant, Distribution, Normal, Uniform

# Weights up to this size get real memory, since some are computed, not sampled, such as a state-space layer's decay.
_MAX_REAL_ELEMENTS = 2**18

Initial = Distribution | torch.Tensor


def _distribution_after(before: Distribution | None, operation: str, arguments: tuple[Any, ...]) -> Distribution | None:
    """The distribution that an in-place operation on a whole weight leaves. None if it is not a simple one."""
    if any(not isinstance(each, int | float) for each in arguments):
        return None
    # The defaults are those of both `normal_` and `uniform_`.
    first = arguments[0] if arguments else 0.0
    second = arguments[1] if len(arguments) > 1 else 1.0
    factor = 1 / first if operation == "div_" else first
    match operation, before:
        case "normal_", _:
            return Normal(mean=first, std=second)
        case "uniform_", _:
            return Uniform(low=first, high=second)
        case "fill_" | "zero_", _:
            return Constant(value=first)
        case "mul_" | "div_", Normal(mean=mean, std=std) if factor > 0:
            return Normal(mean=mean * factor, std=std * factor)
        case "mul_" | "div_", Uniform(low=low, high=high) if factor > 0:
            return Uniform(low=low * factor, high=high * factor)
    return None


class _Recorder(TorchDispatchMode):
    def __init__(self, parameters: Mapping[str, torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._parameters = {storage_id(each.untyped_storage()): (name, each) for name, each in parameters.items()}
        self.distributions: dict[str, Distribution | None] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operation = func.overloadpacket.__name__
        if operation.endswith("_") and (found := self._parameters.get(storage_id(args[0].untyped_storage()))):
            name, parameter = found
            if args[0].numel() == parameter.numel():
                self.distributions[name] = _distribution_after(self.distributions.get(name), operation, args[1:])
            elif not parameter.is_meta:  # a change to a part of a large weight, such as a padding row, is dropped
                self.distributions[name] = None
            if parameter.is_meta:
                return args[0]
        return func(*args, **(kwargs or {}))


def initialize_on_meta(model: PreTrainedModel, seed: int, random_weights: bool) -> dict[str, Initial | None]:
    """Leaves real buffers on the CPU.

    With `random_weights`, returns each weight's distribution, or its values if it is small and has none. A large
    weight with no plain distribution gets None.
    """
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if buffer.is_meta:
            dtype = torch.float32 if buffer.is_floating_point() and stays_fp32(model, name) else buffer.dtype
            set_tensor(model, [name], torch.zeros_like(buffer, device="cpu", dtype=dtype))
    names = names_by_parameter(model)
    small = [parameter for parameter in names if random_weights and parameter.numel() <= _MAX_REAL_ELEMENTS]
    for parameter in small:
        set_tensor(model, names[parameter], nn.Parameter(torch.zeros(parameter.shape)))
    parameters = dict(model.named_parameters())
    with seeded(seed), _Recorder(parameters) as recorder:
        run_initializers(model)
    for parameter in small:
        set_tensor(model, names[parameter], parameter)
    if not random_weights:
        return {}
    return {
        name: recorder.distributions.get(name) or (None if parameter.is_meta else parameter.detach())
        for name, parameter in parameters.items()
    }
