"""Stops a caller's own loop on a layout that only the built-in training step can run. It would be wrong in silence."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from shardplan.schemas import codes
from shardplan.schemas.diagnostic import ShardplanError
from shardplan.schemas.mesh import Mesh

_IN_STEP = "shardplan_in_step"
_HINT = "use `shardplan run`, or give the spec a `parallel` without context and pipeline"


def refuse_own_loops(model: nn.Module, mesh: Mesh) -> None:
    """Call it after FSDP has wrapped the model, so that this hook runs before FSDP's."""

    def refuse(module: nn.Module, inputs: object) -> None:
        if vars(module).get(_IN_STEP):
            return
        if mesh.pipeline > 1:
            message = f"under pipeline={mesh.pipeline} a rank has only a part of the model, so it cannot be called"
            raise ShardplanError(codes.NOT_RUNNABLE.at("parallel.pipeline", message, _HINT))
        if torch.is_grad_enabled():
            message = f"under context={mesh.context} a loop of your own would count each example that many times"
            raise ShardplanError(codes.NOT_RUNNABLE.at("parallel.context", message, _HINT))

    if mesh.pipeline > 1 or mesh.context > 1:
        model.register_forward_pre_hook(refuse, prepend=True)


@contextmanager
def in_built_in_step(model: nn.Module) -> Iterator[None]:
    vars(model)[_IN_STEP] = True
    try:
        yield
    finally:
        del vars(model)[_IN_STEP]
