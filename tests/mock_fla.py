"""A stand-in for the fla package: its functions' arguments and input rules, computed token by token."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

import torch
from torch.nn.functional import silu


def _places(tensor, cu_seqlens=None, cu_seqlens_cpu=None):
    """Each token's place in its example."""
    if cu_seqlens is None:
        return list(range(tensor.shape[1]))
    assert len(tensor) == 1 and cu_seqlens[-1] == tensor.shape[1] and torch.equal(cu_seqlens, cu_seqlens_cpu)
    return [place for length in cu_seqlens.diff().tolist() for place in range(length)]


def causal_conv1d(x, weight, bias, activation, **bounds):
    places = torch.tensor(_places(x, **bounds))[:, None]
    taps = enumerate(weight.float().unbind(1)[::-1])
    output = sum(x.float().roll(back, 1) * tap * (places >= back) for back, tap in taps) + (0 if bias is None else bias)
    return (silu(output) if activation else output).to(x.dtype), None


def _recurrence(q, k, v, g, beta, bounds):
    """`g` has a decay for each channel of the key, or one for all. With `beta`, this is the delta rule."""
    outputs = []
    for token, place in enumerate(_places(q, **bounds)):
        query, key, value, decay = (each[:, token].float() for each in (q, k, v, g))
        if place == 0:
            state = torch.zeros(*key.shape, value.shape[-1])
        state = state * decay.exp()[..., None]
        if beta is not None:
            value = beta[:, token, :, None] * (value - (key[..., None] * state).sum(-2))
        state = state + key[..., None] * value[..., None, :]
        outputs.append((query[..., None] * state).sum(-2))
    return torch.stack(outputs, dim=1).to(v.dtype), None


def chunk_kda(q, k, v, g, beta, use_qk_l2norm_in_kernel, **bounds):
    q, k = (each.float().repeat_interleave(v.shape[2] // each.shape[2], dim=2) for each in (q, k))
    if use_qk_l2norm_in_kernel:
        q, k = (each * (each.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for each in (q, k))
    return _recurrence(q * k.shape[-1] ** -0.5, k, v, g, beta, bounds)


def chunk_gated_delta_rule(q, k, v, g, beta, **options):
    return chunk_kda(q, k, v, g[..., None], beta, **options)


def chunk_simple_gla(q, k, v, g, scale, **bounds):
    assert q.shape[:3] == k.shape[:3] == v.shape[:3] == g.shape and q.dtype == k.dtype == v.dtype
    return _recurrence(q * scale, k, v, g[..., None], None, bounds)


_FUNCTIONS = {
    "fla.modules.causal_conv1d": causal_conv1d,
    "fla.ops.gated_delta_rule": chunk_gated_delta_rule,
    "fla.ops.kda": chunk_kda,
    "fla.ops.simple_gla": chunk_simple_gla,
}


def install(monkeypatch, ignores_bounds=None):
    """Returns the names of the functions that get called. `ignores_bounds` names one that is planted wrong."""
    called = set()

    def watched(function):
        def run(*inputs, **options):
            called.add(function.__name__)
            if function.__name__ == ignores_bounds:
                options = {name: each for name, each in options.items() if not name.startswith("cu_seqlens")}
            return function(*inputs, **options)

        return run

    for name in ("fla", *_FUNCTIONS):
        monkeypatch.setitem(sys.modules, name, module_from_spec(ModuleSpec(name, None)))
    for name, function in _FUNCTIONS.items():
        setattr(sys.modules[name], function.__name__, watched(function))
    return called


def uninstall(monkeypatch):
    monkeypatch.setitem(sys.modules, "fla", None)
