"""Quantised bytes against bitsandbytes' own results, whole, in shards and by expert."""

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, int8_vectorwise_dequant, quantize_4bit
from bitsandbytes.nn import Int8Params
from torch.nn.functional import linear
from torch.utils._python_dispatch import TorchDispatchMode

from shardplan.runtime.adapters.packed_matrices import PackedMatrices
from shardplan.runtime.adapters.packing import pack, split_packed, unpack
from shardplan.schemas.plan.packing import Packing


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def packing_of(values, rows, columns):
    return Packing(rows, columns, "int8", "fp32", columns) if values == "int8" else Packing(rows, columns, values)


def packed_experts(weights, packing):
    return torch.stack([pack(matrix, packing, same_on_any_threads=True) for matrix in weights])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(130, 128), (6, 20), (3, 7)])
@pytest.mark.parametrize("values", ["nf4", "fp4"])
def test_each_expert_has_the_values_that_bitsandbytes_gives_it_alone(values, shape, dtype):
    weights, packing = random(3, *shape).to(dtype), Packing(*shape, values)
    states = [quantize_4bit(each, compress_statistics=True, quant_type=values) for each in weights]
    for _, state in states:  # its kernel for odd widths is compiled, which is slow
        state.shape = (shape[0] * shape[1] + shape[0] * shape[1] % 2,)
    expected = torch.stack([dequantize_4bit(*each)[: weights[0].numel()].view(shape) for each in states])
    assert unpack(packed_experts(weights, packing), packing, dtype).equal(expected)


def test_8_bits_are_the_weights_of_load_in_8bit():
    weight, packing = random(10, 70), packing_of("int8", 10, 70)
    weight[3] = 0
    stock = Int8Params(weight, requires_grad=False).to("cpu")
    expected = int8_vectorwise_dequant(stock.data, stock.SCB)
    found = unpack(pack(weight, packing)[None], packing, torch.float32)[0]
    torch.testing.assert_close(found, expected, rtol=3e-7, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("shape", "shards"), [((192, 384), 3), ((8, 192), 2), ((12, 20), 4), ((9, 15), 3)])
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("values", ["nf4", "fp4", "int8"])
def test_a_shard_has_the_values_of_the_whole_matrix(values, dim, shape, shards, dtype):
    packing = packing_of(values, *shape)
    packed = pack(random(*shape).to(dtype), packing)
    parts = unpack(split_packed(packed, packing, dim, shards).view(shards, -1), packing.shard(dim, shards), dtype)
    assert torch.cat(parts.unbind(), dim).equal(unpack(packed[None], packing, dtype)[0])


def test_the_number_of_threads_does_not_change_an_expert():
    weights, packing, threads = random(2, 1500, 2048), Packing(1500, 2048), torch.get_num_threads()
    results = []
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            results.append(packed_experts(weights, packing))
    finally:
        torch.set_num_threads(threads)
    assert results[0].equal(results[1])


class Operators(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("values", ["nf4", "int8"])
def test_more_experts_take_no_more_operators(values):
    packing, counts = packing_of(values, 16, 64), []
    for experts in (2, 2, 16):  # the first call fills a cache
        packed = packed_experts(random(experts, 16, 64), packing)
        with Operators() as operators:
            unpack(packed, packing, torch.float32)
        counts.append(operators.count)
    assert counts[1] == counts[2]


PRODUCTS = {
    "bmm": lambda rows, weights: torch.bmm(rows, weights),
    "operator": lambda rows, weights: rows @ weights,
    "transposed": lambda rows, weights: torch.bmm(rows[..., :8], weights.transpose(1, 2)),
    "one expert": lambda rows, weights: linear(rows[0, :, :8], weights[torch.tensor(1)]),
}
OTHER_USES = {
    "einsum": lambda rows, weights: torch.einsum("eti,eio->eto", rows, weights),
    "method": lambda rows, weights: rows @ weights.flatten(0, 1)[: weights.shape[1]],
    "index": lambda rows, weights: rows @ weights[torch.tensor([2, 0, 0])],
}


@pytest.mark.parametrize("with_update", [False, True])
@pytest.mark.parametrize("use", PRODUCTS | OTHER_USES)
def test_a_model_s_own_code_gets_what_a_tensor_would_give(use, with_update):
    packing = Packing(16, 8)
    packed = packed_experts(random(3, 16, 8), packing)
    rows, left, right = (random(*shape).requires_grad_() for shape in ((3, 5, 16), (3, 16, 2), (3, 2, 8)))
    matrices = PackedMatrices(packed, packing, torch.float32, (left, right) if with_update else None)
    plain = unpack(packed, packing, torch.float32) + (left @ right if with_update else 0)
    compute, inputs = (PRODUCTS | OTHER_USES)[use], (rows, left, right) if with_update else (rows,)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        found = compute(rows, matrices)
    results = [(each, *torch.autograd.grad(each.square().sum(), inputs)) for each in (found, compute(rows, plain))]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)
    if use in PRODUCTS:
        assert not any(set(each.shape[-2:]) == {16, 8} for each in saved)
