"""Gives torch's operators for variable-length attention a CPU kernel: the plain formula. Import it for that."""

import torch
from torch.nn.attention import varlen


def _weights(query, key, starts, scale, window):
    """(heads, tokens, tokens)"""
    place = torch.arange(len(query))
    example, behind = torch.bucketize(place, starts[1:].long(), right=True), place[:, None] - place
    seen = (example[:, None] == example) & (behind >= 0) & (behind <= (window[0] if window[0] >= 0 else len(query)))
    scores = torch.einsum("qhd,khd->hqk", query.float(), _repeated(key, query)) * scale
    return scores.masked_fill(~seen, -torch.inf).softmax(dim=-1)


def _repeated(tensor, query):
    return tensor.float().repeat_interleave(query.shape[1] // tensor.shape[1], dim=1)


@varlen._varlen_attn.register_kernel("cpu")
def _forward(query, key, value, starts, _, longest, __, is_causal=False, scale=None, window=None, *more):
    assert longest >= starts.diff().max()
    output = torch.einsum("hqk,khd->qhd", _weights(query, key, starts, scale, window), _repeated(value, query))
    unused = torch.zeros(query.shape[1], len(query)), torch.zeros(2, dtype=torch.uint64)
    return torch.empty_like(query).copy_(output), *unused


@varlen._varlen_attn_backward.register_kernel("cpu")
def _backward(upstream, query, key, value, output, lse, starts, _, longest, __, causal, rng, scale, window, *more):
    weights, upstream = _weights(query, key, starts, scale, window), upstream.float()
    grad_weights = torch.einsum("qhd,khd->hqk", upstream, _repeated(value, query))
    grad_scores = weights * (grad_weights - (weights * grad_weights).sum(dim=-1, keepdim=True)) * scale
    by_query_head = (
        torch.einsum("hqk,khd->qhd", grad_scores, _repeated(key, query)),
        torch.einsum("hqk,qhd->khd", grad_scores, query.float()),
        torch.einsum("hqk,qhd->khd", weights, upstream),
    )
    pairs = zip(by_query_head, (query, key, value), strict=True)
    return tuple(torch.empty_like(like).copy_(each.unflatten(1, (like.shape[1], -1)).sum(2)) for each, like in pairs)
