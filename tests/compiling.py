"""Chooses the backend of `torch.compile`. `set_stance` would also turn `fullgraph` off."""

from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import torch
from torch._dynamo.utils import counters

from shardplan.training.kernels import fused_softmax


@contextmanager
def compiling_with(backend):
    """Starts with nothing compiled and nothing counted."""
    real = torch.compile

    def with_backend(function, options, **settings):
        return real(function, backend=backend, **settings)

    torch.compiler.reset()
    counters.clear()
    fused_softmax._compiled.cache_clear()
    try:
        with nullcontext() if backend == "inductor" else patch.object(torch, "compile", with_backend):
            yield
    finally:
        fused_softmax._compiled.cache_clear()
