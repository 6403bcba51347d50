"""flash-linear-attention's kernels on fake tensors: what version 0.6 keeps, and what it allocates on the way."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from shardplan.schemas.graph.hybrid import ConvolutionShape, HybridShape, Scan, ScanShape
from shardplan.training.kernels import hybrid_fla

_CHUNK = 64
_FP32 = 4


class _Bytes(NamedTuple):
    """For each token, besides the kernel's inputs, its output and their gradients."""

    kept: int
    forward: int
    backward: int


def _allocate(like: torch.Tensor, token_bytes: int) -> torch.Tensor:
    return like.new_empty(*like.shape[:2], token_bytes, dtype=torch.uint8)


class _Kernel(torch.autograd.Function):
    """Its output is like its first input. It keeps its inputs, and not its output."""

    @staticmethod
    def forward(ctx: Any, sizes: _Bytes, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.sizes = sizes
        ctx.save_for_backward(_allocate(inputs[0], sizes.kept), *inputs)
        _scratch = _allocate(inputs[0], sizes.forward)
        return inputs[0].new_empty(inputs[0].shape)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        _, *inputs = ctx.saved_tensors
        _scratch = _allocate(upstream, ctx.sizes.backward)
        return None, *map(torch.empty_like, inputs)


def _run(sizes: _Bytes, *inputs: torch.Tensor | None) -> tuple[torch.Tensor, None]:
    return _Kernel.apply(sizes, *(each for each in inputs if each is not None)), None  # type: ignore[no-untyped-call]


def _convolution(
    seen: list[HybridShape],
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str | None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    channels, width = weight.shape
    seen.append(ConvolutionShape(channels=channels, width=width, bias=bias is not None, silu=bool(activation)))
    # The backward pass recomputes the activation's input, and sums the weight's gradient chunk by chunk.
    recomputed = channels * x.element_size() if activation else 0
    return _run(_Bytes(0, 0, recomputed + weight.numel() * _FP32 // _CHUNK), x, weight, bias)


def _scan_bytes(shape: ScanShape, element: int) -> _Bytes:
    """A scan keeps no states. It holds one for each chunk while it runs, and the backward pass adds their gradients."""
    key, value = shape.heads * shape.key_dim, shape.heads * shape.value_dim
    states = key * shape.value_dim // _CHUNK
    within_chunk = shape.heads * _CHUNK
    if shape.kernel == "mamba2_scan":
        return _Bytes(kept=0, forward=states * element, backward=2 * states * _FP32)
    # The delta rule also keeps each chunk's triangular system, and from it makes corrected keys and values.
    # Its normalised queries and keys are kept in place of those it was given.
    kept = within_chunk * element
    forward = (states + 3 * key + 2 * value) * element
    backward = (2 * states + key + 4 * value) * element
    if shape.kernel == "gated_delta_rule":
        return _Bytes(kept, forward, backward)
    # With a decay for each channel come the scores, decayed queries and keys, and gradients in fp32.
    return _Bytes(2 * kept, forward + key * element, backward + key * element + (4 * key + 2 * within_chunk) * _FP32)


def _scan(
    seen: list[HybridShape],
    kernel: Scan,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    shape = ScanShape(kernel=kernel, heads=v.shape[2], key_heads=k.shape[2], key_dim=k.shape[3], value_dim=v.shape[3])
    seen.append(shape)
    return _run(_scan_bytes(shape, v.element_size()), v.contiguous(), q.contiguous(), k.contiguous(), g.float(), beta)


@contextmanager
def fla_kernels() -> Iterator[list[HybridShape]]:
    """For a dry run, whether or not the package is installed. Yields the shapes of the calls."""
    seen: list[HybridShape] = []
    stand_in = hybrid_fla.Fla(
        causal_conv1d=partial(_convolution, seen),
        chunk_gated_delta_rule=partial(_scan, seen, "gated_delta_rule"),
        chunk_kda=partial(_scan, seen, "kimi_delta"),
        chunk_simple_gla=partial(_scan, seen, "mamba2_scan"),
    )
    with patch.object(hybrid_fla, "load_fla", lambda: stand_in):
        yield seen
