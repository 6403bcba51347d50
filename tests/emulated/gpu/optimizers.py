"""The fused optimizers. CUDA's walk all of a parameter's tensors as flat memory; the CPU's do not check for that."""

from functools import partial

import torch

from tests.emulated.gpu.cards import require


def _layout(tensor):
    return (
        tensor.dtype,
        tensor.shape,
        [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1],
    )


def _is_dense(tensor):
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).is_contiguous()


def _step(operator, list_count, *arguments, **options):
    for parameter, *others in zip(*filter(None, arguments[:list_count]), strict=True):
        is_alike = _is_dense(parameter) and all(_layout(each) == _layout(parameter) for each in others)
        require(is_alike, "params, grads and the optimizer's state must have same dtype, device, and layout")
    return operator(*arguments, **options)


KERNELS = {
    "aten::_fused_adamw_": partial(_step, torch.ops.aten._fused_adamw_.default, 5),
    "aten::_fused_sgd_": partial(_step, torch.ops.aten._fused_sgd_.default, 3),
}
