"""Wrong kernels, for a test to plant."""

from contextlib import nullcontext
from unittest.mock import patch

import torch
import torch.distributed as dist

from tests.emulated.gpu import flash, flash3, flex, matmuls, operators

FORWARD, BACKWARD = "aten::_flash_attention_forward", "aten::_flash_attention_backward"


def planted(kernels, rank=None):
    """On one rank, or on all."""
    return patch.dict(operators.KERNELS, kernels) if rank in (None, dist.get_rank()) else nullcontext()


def _as_one_example(kernel, bounds_at):
    def ignoring_bounds(*arguments, **options):
        starts = arguments[bounds_at][[0, -1]]
        tokens = int(starts[-1])
        return kernel(*arguments[:bounds_at], starts, starts, tokens, tokens, *arguments[bounds_at + 4 :], **options)

    return ignoring_bounds


def varlen_ignores_bounds(rank=None):
    return planted({FORWARD: _as_one_example(flash.forward, 3), BACKWARD: _as_one_example(flash.backward, 6)}, rank)


def varlen_loses_a_key_gradient():
    def backward(*arguments, **options):
        query, key, value = flash.backward(*arguments, **options)
        key[0] = 0
        return query, key, value

    return planted({BACKWARD: backward})


def varlen_raises():
    def forward(*_, **__):
        raise RuntimeError("no kernel image is available for execution on the device")

    return planted({FORWARD: forward})


def flash_3_doubles_a_gradient():
    def backward(*arguments):
        flash3.backward(*arguments)
        arguments[6].mul_(2)

    return planted({"flash_attn_3::bwd": backward})


def empty_experts_get_a_gradient():
    def grouped(left, right, ends, *rest):
        product = matmuls.grouped(left, right, ends, *rest)
        if product.ndim == 3:
            product[ends.diff(prepend=ends.new_zeros(1)) == 0] = 1
        return product

    return planted({"aten::_grouped_mm": grouped})


def flex_skips_full_blocks():
    right = flex.forward

    def forward(query, key, value, score_mod, mask, *rest):
        return right(query, key, value, score_mod, (*mask[:4], torch.zeros_like(mask[4]), *mask[5:]), *rest)

    return patch.object(flex, "forward", forward)


def fp8_ignores_a_scale():
    def scaled(left, right, left_scale, right_scale, *rest):
        return matmuls.scaled(left, right, left_scale, right_scale.roll(1) * 2, *rest)

    return planted({"aten::_scaled_mm": scaled})


def all_reduce_loses_an_element(rank):
    def all_reduce(tensors, *rest):
        results, work = torch.ops.c10d.allreduce_.default(tensors, *rest)
        work.wait()
        tensors[0].view(-1)[-1] = 0
        return results, work

    return planted({"c10d::allreduce_": all_reduce}, rank)


def compiler_doubles_gradients():
    """Of every graph's results, which keep their values."""
    right = torch._TorchCompileInductorWrapper.__call__

    def doubling(result):
        return 2 * result - result.detach() if isinstance(result, torch.Tensor) and result.requires_grad else result

    def compile_graph(self, graph, inputs, **options):
        compiled = right(self, graph, inputs, **options)
        return lambda *arguments: [doubling(each) for each in compiled(*arguments)]

    return patch.object(torch._TorchCompileInductorWrapper, "__call__", compile_graph)
