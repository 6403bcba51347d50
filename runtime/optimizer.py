"""The plan's fused optimizer."""

from collections import defaultdict
from collections.abc import Iterable
from typing import assert_never

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardplan.runtime.tensors import like, local
from shardplan.schemas.spec import AdamW, Optimizer, Sgd


def _zeros(parameter: nn.Parameter) -> torch.Tensor:
    return like(parameter, torch.zeros_like(local(parameter)))


def build_optimizer(parameters: Iterable[nn.Parameter], settings: Optimizer) -> torch.optim.Optimizer:
    """Its state exists from the start, so that a checkpoint can load into it and a skipped first step is harmless."""
    # A fused kernel takes one mesh at a time. Norms and biases do not decay.
    by_kind: dict[object, list[nn.Parameter]] = defaultdict(list)
    for parameter in parameters:
        mesh = parameter.device_mesh if isinstance(parameter, DTensor) else None
        by_kind[mesh, local(parameter).device, parameter.ndim > 1].append(parameter)
    groups = [
        {"params": group, "weight_decay": settings.weight_decay if group[0].ndim > 1 else 0.0}
        for group in by_kind.values()
    ]
    assert settings.lr is not None  # the compiler fills it in
    optimizer: torch.optim.Optimizer
    match settings:
        case AdamW():
            optimizer = torch.optim.AdamW(groups, settings.lr, settings.betas, settings.eps, fused=True)
            for parameter in (each for group in by_kind.values() for each in group):
                step = torch.zeros((), device=local(parameter).device)
                optimizer.state[parameter] = {
                    "step": step,
                    "exp_avg": _zeros(parameter),
                    "exp_avg_sq": _zeros(parameter),
                }
        case Sgd():
            optimizer = torch.optim.SGD(groups, settings.lr, settings.momentum, fused=True)
            for parameter in (each for group in by_kind.values() for each in group if settings.momentum):
                optimizer.state[parameter] = {"momentum_buffer": _zeros(parameter)}
        case _:
            assert_never(settings)
    return optimizer
