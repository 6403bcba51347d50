import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import varlen

from shardplan.training.kernels.attention import PackedAttention
from shardplan.training.kernels.attention_formula import AttentionTerms, attention_formula, visible
from shardplan.training.kernels.flex_attention import block_mask

LENGTHS = (9, 1, 14)
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def by_formula(query, key, value, starts, _, longest, __, scale, window_size, enable_gqa=True):
    """What `varlen_attn` is documented to compute."""
    assert longest == max(LENGTHS)
    assert starts.dtype == torch.int32
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for each in (key, value))
    outputs = []
    for start, end in itertools.pairwise(starts.tolist()):
        back = torch.arange(end - start)[:, None] - torch.arange(end - start)
        hidden = (back < -window_size[1]) | ((back > window_size[0]) & (window_size[0] >= 0))
        scores = torch.einsum("qhd,khd->hqk", query[start:end], key[start:end]) * scale
        outputs.append(
            torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), value[start:end])
        )
    return torch.cat(outputs)


def results_of(kernel, lengths, inputs, window):
    attention = PackedAttention(kernel)
    attention.begin(lengths, inputs[0].device)
    output, _ = attention(torch.nn.Identity(), *inputs, scaling=0.1, sliding_window=window)
    return output, *torch.autograd.grad(output.sin().sum(), inputs)


@settings(max_examples=40)
@given(
    lengths=st.lists(st.sampled_from([1, 2, 40, 127, 128, 129, 256, 300]), min_size=1, max_size=5),
    window=st.sampled_from([None, 1, 7, 128, 200]),
    key_heads=st.sampled_from([1, 2, 4]),
)
def test_strips_agree_with_sdpa(lengths, window, key_heads):
    torch.manual_seed(0)
    inputs = [torch.randn(1, heads, sum(lengths), 8, requires_grad=True) for heads in (4, key_heads, key_heads)]
    found, expected = (results_of(kernel, lengths, inputs, window) for kernel in ("strips", "sdpa"))
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("bias", [0, 100])
def test_strips_in_bf16_are_as_exact_as_sdpa_even_with_huge_scores(bias):
    torch.manual_seed(0)
    query, key, value = (torch.randn(1, 2, 200, 64) for _ in range(3))
    query[..., 0], key[..., 0] = bias, bias
    exact = [each.bfloat16().double().requires_grad_() for each in (query, key, value)]
    rounded = [each.detach().bfloat16().requires_grad_() for each in exact]
    expected = results_of("sdpa", [200], exact, None)
    ours, theirs = (results_of(kernel, [200], rounded, None) for kernel in ("strips", "sdpa"))
    for found, usual, right in zip(ours, theirs, expected, strict=True):
        assert (found - right).norm() < 2 * (usual - right).norm()


@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def test_the_variable_length_kernel_agrees_with_sdpa(monkeypatch, window, device):
    if device == "cpu":
        monkeypatch.setattr(varlen, "varlen_attn", by_formula)
    dtype, tolerance = (torch.float32, 1e-5) if device == "cpu" else (torch.bfloat16, 3e-2)
    torch.manual_seed(0)
    inputs = [
        torch.randn(1, heads, sum(LENGTHS), 64, dtype=dtype, device=device, requires_grad=True) for heads in (4, 2, 2)
    ]
    results = [results_of(kernel, LENGTHS, inputs, window) for kernel in ("varlen", "sdpa")]
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


@settings(max_examples=40)
@given(
    lengths=st.lists(st.sampled_from([1, 2, 40, 127, 128, 129, 256, 300, 700]), min_size=1, max_size=4),
    window=st.sampled_from([None, 1, 7, 128, 129, 200, 400]),
)
def test_flexs_tables_list_just_the_blocks_in_which_a_token_sees_another(lengths, window):
    cpu, tokens = torch.device("cpu"), sum(lengths)
    mask = block_mask(lengths, window, cpu)
    places = torch.arange(mask.seq_lengths[0])
    seen = mask.mask_mod(0, 0, places[:, None], places)
    assert torch.equal(seen[:tokens, :tokens], torch.block_diag(*(visible(each, window, cpu) for each in lengths)))

    def listed(counts, indices):
        return [set(row[:count].tolist()) for count, row in zip(counts[0, 0], indices[0, 0], strict=True)]

    tiles = [row.split(128, dim=1) for row in seen.split(128)]
    partial, full = listed(mask.kv_num_blocks, mask.kv_indices), listed(mask.full_kv_num_blocks, mask.full_kv_indices)
    for number, row in enumerate(tiles):
        assert full[number] == {index for index, tile in enumerate(row) if index < number and tile.all()}
        assert partial[number] == {index for index, tile in enumerate(row) if tile.any()} - full[number]


@pytest.mark.parametrize(("head_dim", "value_dim"), [(8, 8), (12, 5)])
@pytest.mark.parametrize("window", [None, 4])
def test_efficient_attention_and_the_formula_agree_with_sdpa(head_dim, value_dim, window):
    torch.manual_seed(0)
    shapes = ((4, head_dim), (2, head_dim), (2, value_dim))
    inputs = [torch.randn(3, heads, 9, width, requires_grad=True) for heads, width in shapes]
    found, expected = (results_of(kernel, [9], inputs, window) for kernel in ("efficient", "sdpa"))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(attention_formula(*inputs, AttentionTerms(0.1, window)), expected[0])
