"""`torch.compile` traces as it would on a GPU. The graphs then run operator by operator, since Inductor cannot."""

import torch


def install():
    run_graphs = torch._dynamo.lookup_backend("aot_eager")
    torch._TorchCompileInductorWrapper.__call__ = lambda _self, graph, inputs, **_: run_graphs(graph, inputs)
