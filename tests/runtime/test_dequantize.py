"""A part of a quantised weight has the bits that it has in the whole, and costs no more than its size."""

import itertools
import math
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from shardplan import ShardplanError
from shardplan.runtime.tensors import slices
from shardplan.runtime.weights import files
from shardplan.schemas.graph import Quantization

FP8 = torch.linspace(-9, 9, 65536).view(256, 256).to(torch.float8_e4m3fn)
FP4 = torch.arange(-128, 128, dtype=torch.int8).view(8, 32)


def stored(folder, tensors, method="fp8", block=(128, 128)):
    save_file(tensors, folder / "weights")
    model = SimpleNamespace(family=None, quantization=Quantization(method=method, block=block))
    with mock.patch.object(files, "fetch_weights", return_value=[folder / "weights"]):
        return files.WeightFiles.of(model, folder)


def assert_every_part_is_that_of(expected, weights):
    assert weights.read("w").view(torch.int32).equal(expected.view(torch.int32))
    spans = ([range(size), range(1, size // 2 + 1), range(size // 2 + 1, size)] for size in expected.shape)
    for box in itertools.product(*spans):
        part = weights.read("w", box)
        assert part.view(torch.int32).equal(expected[slices(box)].view(torch.int32)), box


@pytest.mark.parametrize(
    ("weight", "scales"),
    [
        (FP8, torch.tensor([[1.0, 0.3], [2.5, 7.0]])),
        (FP4, torch.arange(120, 136, dtype=torch.uint8).view(8, 2)),
        (FP4, torch.full((8, 2), 0.25).to(torch.float8_e8m0fnu)),
        (torch.ones(4, 4).to(torch.float8_e4m3fn), torch.tensor(0.5)),
    ],
    ids=["fp8-blocks", "fp4-byte-scales", "fp4-exponent-scales", "one-scale"],
)
def test_agrees_with_transformers(tmp_path, weight, scales):
    expected = Fp8Dequantize(None)._dequantize_one(weight, scales, torch.float32)
    assert_every_part_is_that_of(expected, stored(tmp_path, {"w": weight, "w_scale_inv": scales}))


@pytest.mark.parametrize("scales_shape", [(4, 3, 2), (1, 3, 2), (4, 1, 31)])
def test_fused_experts_with_short_blocks_at_the_edges(tmp_path, scales_shape):
    weight, scales = torch.randn(4, 29, 31).to(torch.float8_e4m3fn), torch.rand(scales_shape)
    rows, columns = (12, 20) if scales_shape[1] == 3 else (29, 1)
    factors = scales.repeat_interleave(rows, 1).repeat_interleave(columns, 2)[:, :29, :31]
    weights = stored(tmp_path, {"w": weight, "w_scale": scales}, block=(12, 20))
    assert_every_part_is_that_of(weight.float() * factors, weights)


def test_mxfp4_agrees_with_transformers(tmp_path):
    blocks = torch.randint(256, (3, 6, 3, 16), dtype=torch.uint8)
    scales = torch.randint(120, 130, blocks.shape[:-1], dtype=torch.uint8)
    weights = stored(tmp_path, {"w_blocks": blocks, "w_scales": scales}, "mxfp4")
    assert_every_part_is_that_of(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32), weights)


@pytest.mark.parametrize("box", [(range(100, 132), range(256)), (range(256), range(100, 132))])
def test_no_tensor_is_much_larger_than_the_part(tmp_path, box):
    weights = stored(tmp_path, {"w": FP8, "w_scale": torch.rand(2, 2)})
    weights.read("w", box)  # opens the file, whose mapping the profiler counts as a tensor
    with torch.profiler.profile(profile_memory=True) as profile:
        weights.read("w", box)
    assert max(event.cpu_memory_usage for event in profile.events()) < 5 * math.prod(map(len, box))


def test_scales_that_cover_no_whole_blocks_are_refused(tmp_path):
    weights = stored(tmp_path, {"w": torch.ones(10, 10).to(torch.float8_e4m3fn), "w_scale": torch.ones(3, 1)})
    with pytest.raises(ShardplanError, match="equal blocks"):
        weights.read("w")
