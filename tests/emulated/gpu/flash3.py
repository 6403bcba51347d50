"""The two operators of FlashAttention 3, with the arguments that torch gives them."""

from functools import partial

import torch

from tests.emulated.gpu import flash, operators

_FORWARD = """fwd(
    Tensor q, Tensor k, Tensor v, Tensor? k_new, Tensor? v_new, Tensor? qv, Tensor? out, Tensor? starts,
    Tensor? key_starts, Tensor? new_starts, Tensor? used_q, Tensor? used_k, int? longest, int? longest_key,
    Tensor? pages, Tensor? batch_index, Tensor? left_padding, Tensor? cos, Tensor? sin, Tensor? rotary_lengths,
    Tensor? q_descale, Tensor? k_descale, Tensor? v_descale, float? scale, bool causal, int left, int right, int chunk,
    float soft_cap, bool interleaved, Tensor? schedule, int splits, bool? pack_gqa, int sm_margin
) -> (Tensor, Tensor, Tensor, Tensor)"""
_BACKWARD = """bwd(
    Tensor upstream, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor(a!) dq, Tensor(b!) dk, Tensor(c!) dv,
    Tensor? starts, Tensor? key_starts, Tensor? used_q, Tensor? used_k, int? longest, int? longest_key, float? scale,
    bool causal, int left, int right, float soft_cap, bool deterministic, int sm_margin
) -> ()"""


def _with_names(operator, arguments):
    return {each.name: value for each, value in zip(operator.default._schema.arguments, arguments, strict=True)}


def _call(kernel, given, tensors, *last):
    bounds = (given[name] for name in ("starts", "key_starts", "longest", "longest_key"))
    options = {"scale": given["scale"], "window_size_left": given["left"], "window_size_right": given["right"]}
    return kernel(*(given[name] for name in tensors), *bounds, 0.0, given["causal"], *last, **options)


def forward(*arguments):
    given = _with_names(torch.ops.flash_attn_3.fwd, arguments)
    output, log_denominator, *_ = _call(flash.forward, given, ("q", "k", "v"), False)
    return output, log_denominator, torch.empty(0), torch.empty(0)


def backward(*arguments):
    given = _with_names(torch.ops.flash_attn_3.bwd, arguments)
    gradients = _call(flash.backward, given, ("upstream", "q", "k", "v", "out", "lse"))
    for name, gradient in zip(("dq", "dk", "dv"), gradients, strict=True):
        given[name].copy_(gradient)


_library = torch.library.Library("flash_attn_3", "DEF")
for _schema, _kernel in ((_FORWARD, forward), (_BACKWARD, backward)):
    _name = f"flash_attn_3::{_library.define(_schema)}"
    operators.KERNELS[_name] = _kernel
    operators.register(_name, partial(operators.run_on_host, _name))
