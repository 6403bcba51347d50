"""Runs a hybrid model's convolutions and scans on packed examples, beside its reference code on each one in fp32."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from shardplan.runtime.building.language_model import build_language_model
from shardplan.runtime.compat.hybrid_layers import Function
from shardplan.schemas.graph.hybrid import ConvolutionShape, HybridShape, ScanShape
from shardplan.schemas.plan import Plan
from shardplan.training.device_checks.kernels import LENGTHS, difference, random_inputs
from shardplan.training.kernels.hybrid import HybridKernels

# Of the worst row. A scan rounds its state in every chunk, and a leak between examples is off by about 100%.
_SCAN_TOLERANCE = 0.15
# For each token. So slow a decay carries a state far past a bound that is ignored.
_LOG_DECAY = -0.03
_TOKENS = sum(LENGTHS)

Inputs = dict[str, torch.Tensor]
Random = Callable[..., torch.Tensor]


def _convolution_inputs(shape: ConvolutionShape, random: Random) -> Inputs:
    inputs = {"hidden": random(_TOKENS, shape.channels), "weight": random(shape.channels, shape.width) / 2}
    return inputs | ({"bias": random(shape.channels)} if shape.bias else {})


def _scan_inputs(shape: ScanShape, random: Random) -> Inputs:
    channels = (shape.key_dim,) if shape.kernel == "kimi_delta" else ()
    return {
        "query": random(_TOKENS, shape.key_heads, shape.key_dim),
        "key": random(_TOKENS, shape.key_heads, shape.key_dim),
        "value": random(_TOKENS, shape.heads, shape.value_dim),
        "step": random(_TOKENS, shape.heads).sigmoid(),
        "decay": _LOG_DECAY * random(_TOKENS, shape.heads, *channels).float().abs(),
    }


def _convolution(
    function: Function, silu: bool, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    output: torch.Tensor = function(hidden[None].mT, weight, bias, activation="silu" if silu else None)
    return output[0].mT


def _delta_rule(function: Function, **inputs: torch.Tensor) -> torch.Tensor:
    query, key, value, step, decay = (each[None] for each in inputs.values())
    output: torch.Tensor = function(query, key, value, g=decay, beta=step, use_qk_l2norm_in_kernel=True)[0]
    return output[0]


def _mamba2_scan(function: Function, **inputs: torch.Tensor) -> torch.Tensor:
    query, key, value, step, decay = (each[None] for each in inputs.values())
    output: torch.Tensor = function(value, step, decay[0].mean(dim=0), key, query, chunk_size=64)
    return output[0]


def _shape_problem(shape: HybridShape, tested: Function, plain: Function, random: Random) -> str | None:
    if isinstance(shape, ConvolutionShape):
        kernel, formula = (partial(_convolution, each, shape.silu) for each in (tested, plain))
        return difference(kernel, formula, _convolution_inputs(shape, random))
    call = _mamba2_scan if shape.kernel == "mamba2_scan" else _delta_rule
    return difference(partial(call, tested), partial(call, plain), _scan_inputs(shape, random), _SCAN_TOLERANCE)


def hybrid_problem(plan: Plan, plan_folder: Path, device: torch.device) -> str | None:
    """What is wrong, or None. It involves no other rank."""
    assert plan.forward.hybrid
    model, _ = build_language_model(plan, plan_folder)
    tested, plain = HybridKernels(model, plan.forward.hybrid), HybridKernels(model, "reference")
    random = random_inputs(plan, device)
    # A row of one example has no bounds, and the kernels then take another path.
    for lengths in (LENGTHS, (_TOKENS,)):
        tested.begin(lengths, device)
        plain.begin(lengths, device)
        for shape in plan.device_checks.hybrid_shapes:
            if problem := _shape_problem(shape, tested.functions[shape.kernel], plain.functions[shape.kernel], random):
                return f"in the {shape.kernel.replace('_', ' ')}, {problem}"
    return None
