"""Attaches a plan's adapters to a model. A scheme is a file here and a line in `_SCHEMES`."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import nn

from shardplan.runtime.adapters.bottleneck import BottleneckScheme
from shardplan.runtime.adapters.ia3 import Ia3Scheme
from shardplan.runtime.adapters.lora import LoraScheme
from shardplan.runtime.adapters.mlp_head import MlpHeadScheme
from shardplan.runtime.adapters.ptuning import PTuningScheme
from shardplan.runtime.adapters.qlora import QLoraScheme
from shardplan.runtime.adapters.scheme import RuntimeScheme, Weights, bad_adapter
from shardplan.runtime.adapters.sdlora import SdLoraScheme
from shardplan.runtime.adapters.selective import SelectiveScheme
from shardplan.runtime.adapters.token_rows import TokenRowsScheme
from shardplan.runtime.tensors import names_by_parameter, set_tensor
from shardplan.schemas.names import lineage, parent_of
from shardplan.schemas.plan.adapters import Resolved, ResolvedAdapter

_SCHEMES: dict[str, Callable[[Any], RuntimeScheme[Resolved]]] = {
    "lora": LoraScheme,
    "qlora": QLoraScheme,
    "ia3": Ia3Scheme,
    "ptuning": PTuningScheme,
    "adapter": BottleneckScheme,
    "mlp_head": MlpHeadScheme,
    "selective": SelectiveScheme,
    "sdlora": SdLoraScheme,
    "token_rows": TokenRowsScheme,
}


def scheme_of(adapter: ResolvedAdapter) -> RuntimeScheme[Resolved]:
    return _SCHEMES[adapter.scheme](adapter)


def attach_adapters(model: nn.Module, adapters: Sequence[ResolvedAdapter]) -> None:
    """The new weights are left on the meta device."""
    for adapter in adapters:
        scheme_of(adapter).attach(model)
        for first, *aliases in adapter.ties:
            set_tensor(model, aliases, model.get_parameter(first))


def _nearest_real_weight(model: nn.Module, name: str) -> torch.Tensor:
    """Gives a new weight its device and dtype, since a model may be spread over devices."""
    ancestors = map(model.get_submodule, lineage(parent_of(name)))
    nearby = chain.from_iterable(ancestor.parameters() for ancestor in ancestors)
    candidates = chain([model.get_parameter(name)], nearby)
    return next(weight for weight in candidates if weight.is_floating_point() and not weight.is_meta)


def attach_trained(model: nn.Module, adapters: Sequence[ResolvedAdapter], weights: Weights) -> None:
    """Attaches adapters with the given weights to an unsharded model, and freezes all other weights."""
    attach_adapters(model, adapters)
    model.requires_grad_(False)
    names = names_by_parameter(model)
    for name in chain.from_iterable(adapter.weights for adapter in adapters):
        old = model.get_parameter(name)
        if weights[name].shape != old.shape:
            message = f"{name} has the shape {tuple(weights[name].shape)} as saved and {tuple(old.shape)} on this model"
            raise bad_adapter(message, "use the base model that the adapter was trained on")
        set_tensor(model, names[old], nn.Parameter(weights[name].to(_nearest_real_weight(model, name), copy=True)))
