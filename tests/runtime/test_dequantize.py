import pytest
import torch
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from shardplan.runtime.weights.dequantize import dequantize_blocks


@pytest.mark.parametrize(
    ("weight", "scales"),
    [
        (torch.linspace(-9, 9, 65536).view(256, 256).to(torch.float8_e4m3fn), torch.tensor([[1.0, 0.3], [2.5, 7.0]])),
        (torch.arange(-128, 128, dtype=torch.int8).view(8, 32), torch.arange(120, 136, dtype=torch.uint8).view(8, 2)),
        (torch.arange(-128, 128, dtype=torch.int8).view(8, 32), torch.full((8, 2), 0.25).to(torch.float8_e8m0fnu)),
        (torch.ones(4, 4).to(torch.float8_e4m3fn), torch.tensor(0.5)),
    ],
    ids=["fp8-blocks", "fp4-byte-scales", "fp4-exponent-scales", "one-scale"],
)
def test_agrees_with_transformers(weight, scales):
    expected = Fp8Dequantize(None)._dequantize_one(weight, scales, torch.float32)
    assert torch.equal(dequantize_blocks(weight, scales, (128, 128)), expected)


def test_scales_that_cover_no_whole_blocks_are_refused():
    with pytest.raises(ValueError, match="equal blocks"):
        dequantize_blocks(torch.ones(10, 10).to(torch.float8_e4m3fn), torch.ones(3, 1), (128, 128))
