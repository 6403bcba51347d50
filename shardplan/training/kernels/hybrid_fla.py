"""flash-linear-attention's Triton kernels, behind the arguments of transformers' reference code."""

import math
from collections.abc import Sequence
from importlib.util import find_spec
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch.nn.functional import softplus

from shardplan.runtime.compat.hybrid_layers import Function
from shardplan.runtime.tensors import uploaded

Bounds = dict[str, torch.Tensor]


class Fla(NamedTuple):
    causal_conv1d: Function
    chunk_gated_delta_rule: Function
    chunk_kda: Function
    chunk_simple_gla: Function


def load_fla() -> Fla | None:
    """None if it is not installed."""
    if find_spec("fla") is None:
        return None
    from fla.modules.causal_conv1d import causal_conv1d
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.kda import chunk_kda
    from fla.ops.simple_gla import chunk_simple_gla

    return Fla(causal_conv1d, chunk_gated_delta_rule, chunk_kda, chunk_simple_gla)


def bounds_of(lengths: Sequence[int], device: torch.device) -> Bounds:
    """The keyword arguments for rows of these examples. The host's copy saves reading the bounds from the device."""
    if len(lengths) == 1:
        return {}
    starts = torch.tensor([0, *accumulate(lengths)])
    return {"cu_seqlens": uploaded(starts, device), "cu_seqlens_cpu": starts}


def has_convolution(activation: str | None = None, dilation: int = 1, **_: Any) -> bool:
    return dilation == 1 and activation in (None, "silu", "swish")


def convolution(
    kernel: Function,
    bounds: Bounds,
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    **_: Any,
) -> torch.Tensor:
    output: torch.Tensor = kernel(hidden.mT, weight=weight, bias=bias, activation=activation, **bounds)[0]
    return output.mT


def delta_rule(
    kernel: Function,
    bounds: Bounds,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    output = kernel(query, key, value, g=g, beta=beta, use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel, **bounds)[0]
    return output, None


def mamba2_scan(
    kernel: Function,
    bounds: Bounds,
    hidden: torch.Tensor,
    dt: torch.Tensor,
    A: torch.Tensor,
    B: torch.Tensor,
    C: torch.Tensor,
    D: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: Sequence[float] = (0.0, math.inf),
    **_: Any,
) -> torch.Tensor:
    """Mamba-2's scan is linear attention with one decay a head: C is the query, B the key and dt * x the value."""
    step = dt.float() if dt_bias is None else dt.float() + dt_bias
    step = (softplus(step) if dt_softplus else step).clamp(dt_limit[0], dt_limit[1])
    heads = hidden.shape[2]
    query, key = (each.repeat_interleave(heads // each.shape[2], dim=2) for each in (C, B))
    value = hidden * step.to(hidden.dtype)[..., None]
    output: torch.Tensor = kernel(query, key, value, g=step * A, scale=1.0, **bounds)[0]
    return output if D is None else output.addcmul(hidden, D.to(hidden.dtype)[:, None])
