"""The kernels of hybrid models: those that mix tokens by a convolution or a recurrent state, and not by attention."""

from typing import Literal

from shardplan.schemas.base import Count, Frozen

Scan = Literal["gated_delta_rule", "kimi_delta", "mamba2_scan"]
HybridKernel = Literal["convolution", Scan]
HybridImplementation = Literal["fla", "reference"]
"""flash-linear-attention's Triton kernels, or the model's own PyTorch code on one example at a time."""


class ConvolutionShape(Frozen):
    kernel: Literal["convolution"] = "convolution"
    channels: Count
    width: Count
    bias: bool
    silu: bool


class ScanShape(Frozen):
    """Each head's state has `key_dim` by `value_dim` numbers."""

    kernel: Scan
    heads: Count
    key_heads: Count
    key_dim: Count
    value_dim: Count


HybridShape = ConvolutionShape | ScanShape
