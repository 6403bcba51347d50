"""The fused loss against the plain formula in fp32."""

import pytest
import torch
from torch._dynamo.utils import counters
from torch.nn.functional import cross_entropy, linear

from shardplan.schemas.graph.probe import LogitTransform
from shardplan.schemas.plan.forward import ChunkedLoss
from shardplan.training.kernels.cross_entropy import ChunkedHead
from tests.compiling import compiling_with

VOCABULARY, WIDTH, CHUNK = 50, 16, 8


def formula(hidden, weight, bias, targets, transform):
    logits = linear(hidden, weight, bias).float() * transform.scale
    capped = logits if transform.cap is None else transform.cap * torch.tanh(logits / transform.cap)
    return cross_entropy(capped, targets, reduction="none")


def assert_matches_the_formula(rows, transform, dtype):
    inputs = [torch.randn(*shape, dtype=dtype) for shape in ((rows, WIDTH), (VOCABULARY, WIDTH), (VOCABULARY,))]
    hidden, weight, bias = (each.requires_grad_() for each in inputs)
    targets, upstream = torch.randint(VOCABULARY, (rows,)), torch.randn(rows)
    head = ChunkedHead(weight, bias, ChunkedLoss(head="", transform=transform, chunk_tokens=CHUNK, fused=True), None)
    losses = formula(*inputs, targets, transform)
    pairs = [
        (head.cross_entropy(hidden, targets) / 4, losses.sum() / 4),
        (head.log_probs(hidden, targets) @ upstream, -losses @ upstream),
    ]
    for found, expected in pairs:
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-4)
        gradients = (torch.autograd.grad(each, inputs, retain_graph=True) for each in (found, expected))
        for own, plain in zip(*gradients, strict=True):
            assert (own - plain).norm() <= (1e-5 if dtype == torch.float32 else 1e-2) * plain.norm()


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("transform", "dtype"), [(LogitTransform(), torch.bfloat16), (LogitTransform(scale=0.5, cap=3), torch.float32)]
)
def test_two_graphs_serve_any_number_of_rows(backend, transform, dtype):
    torch.manual_seed(0)
    with compiling_with(backend):
        for rows in (1, 0, 2, CHUNK, CHUNK + 1, VOCABULARY):
            assert_matches_the_formula(rows, transform, dtype)
    assert counters["stats"]["unique_graphs"] == 2
