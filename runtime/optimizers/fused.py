"""AdamW and SGD, on torch's fused kernels. Shards in fp32 go in one call, and those in bf16 a piece at a time."""

from collections.abc import Sequence
from typing import NamedTuple, assert_never

import torch
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from shardplan.runtime.optimizers.expansion import Expansion
from shardplan.runtime.optimizers.shard import Rates, TrainedShard, pieces
from shardplan.schemas.optimizers import AdamW, Sgd


class _Operands(NamedTuple):
    weight: torch.Tensor
    gradient: torch.Tensor
    state: Sequence[torch.Tensor]
    step: torch.Tensor | None

    @classmethod
    def of(cls, shard: TrainedShard) -> "_Operands":
        state = [shard.state[tensor.name] for tensor in shard.state_tensors if tensor.kind == "values"]
        return cls(shard.weight, shard.gradient, state, shard.state.get("step"))


def _run_kernel(operands: Sequence[_Operands], rule: AdamW | Sgd, rates: Rates) -> None:
    weights, gradients = [each.weight for each in operands], [each.gradient for each in operands]
    state = [list(tensors) for tensors in zip(*(each.state for each in operands), strict=True)]
    match rule:
        case AdamW():
            (first, second), (beta1, beta2) = state, rule.betas
            steps = [each.step for each in operands if each.step is not None]
            adamw(
                weights, gradients, first, second, [], steps, fused=True, amsgrad=False, maximize=False,
                beta1=beta1, beta2=beta2, eps=rule.eps, lr=rates.lr, weight_decay=rates.weight_decay,
            )  # fmt: skip
        case Sgd():
            buffers: list[torch.Tensor | None] = [*state[0]] if state else [None] * len(weights)
            sgd(
                weights, gradients, buffers, fused=True, dampening=0.0, nesterov=False, maximize=False,
                momentum=rule.momentum, lr=rates.lr, weight_decay=rates.weight_decay,
            )  # fmt: skip
        case _:
            assert_never(rule)


def _update_in_pieces(whole: _Operands, rule: AdamW | Sgd, rates: Rates, expansion: Expansion) -> None:
    for gradient, *stored in pieces(whole.gradient, whole.weight, *whole.state):
        step = None if whole.step is None else whole.step.clone()  # the kernel counts each call as a step
        with expansion.in_fp32(*stored) as (weight, *state):
            _run_kernel([_Operands(weight, gradient.float(), state, step)], rule, rates)
        del weight, state  # before the next piece is expanded
    if whole.step is not None:
        whole.step.add_(1)


def fused_update(shards: Sequence[TrainedShard], rule: AdamW | Sgd, rates: Rates, expansion: Expansion) -> None:
    operands = [_Operands.of(shard) for shard in shards]
    if in_fp32 := [each for each in operands if each.weight.dtype == torch.float32]:
        _run_kernel(in_fp32, rule, rates)
    for each in operands:
        if each.weight.dtype != torch.float32:
            _update_in_pieces(each, rule, rates, expansion)
