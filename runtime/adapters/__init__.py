"""Attaches a plan's adapters to a model. A scheme is a file here and a line in `_SCHEMES`."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import nn

from shardplan.runtime.adapters.bottleneck import Bottleneck
from shardplan.runtime.adapters.ia3 import Ia3
from shardplan.runtime.adapters.lora import Lora
from shardplan.runtime.adapters.mlp_head import MlpHead
from shardplan.runtime.adapters.ptuning import PTuning
from shardplan.runtime.adapters.qlora import QLora
from shardplan.runtime.adapters.scheme import Scheme, Weights, bad_adapter
from shardplan.runtime.adapters.sdlora import SdLora
from shardplan.runtime.adapters.selective import Selective
from shardplan.runtime.tensors import names_by_parameter, set_tensor
from shardplan.schemas.names import lineage, parent_of
from shardplan.schemas.plan.adapters import Resolved, ResolvedAdapter

_SCHEMES: dict[str, Callable[[Any], Scheme[Resolved]]] = {
    "lora": Lora,
    "qlora": QLora,
    "ia3": Ia3,
    "ptuning": PTuning,
    "adapter": Bottleneck,
    "mlp_head": MlpHead,
    "selective": Selective,
    "sdlora": SdLora,
}


def scheme_of(adapter: ResolvedAdapter) -> Scheme[Resolved]:
    return _SCHEMES[adapter.scheme](adapter)


def attach_adapters(model: nn.Module, adapters: Sequence[ResolvedAdapter]) -> None:
    """The new weights are left on the meta device."""
    for adapter in adapters:
        scheme_of(adapter).attach(model)
        for first, *aliases in adapter.ties:
            set_tensor(model, aliases, model.get_parameter(first))


def _beside(model: nn.Module, name: str) -> torch.Tensor:
    """The nearest real weight. A model may be spread over devices."""
    nearby = (each for ancestor in lineage(parent_of(name)) for each in model.get_submodule(ancestor).parameters())
    return next(
        each for each in chain([model.get_parameter(name)], nearby) if each.is_floating_point() and not each.is_meta
    )


def attach_trained(model: nn.Module, adapters: Sequence[ResolvedAdapter], weights: Weights) -> None:
    """For a whole model in one process. Only the adapters' weights are left trainable."""
    attach_adapters(model, adapters)
    model.requires_grad_(False)
    names = names_by_parameter(model)
    for name in (name for adapter in adapters for name in adapter.weights):
        old = model.get_parameter(name)
        if weights[name].shape != old.shape:
            message = f"{name} has the shape {tuple(weights[name].shape)} as saved and {tuple(old.shape)} on this model"
            raise bad_adapter(message, "use the base model that the adapter was trained on")
        set_tensor(model, names[old], nn.Parameter(weights[name].to(_beside(model, name), copy=True)))
