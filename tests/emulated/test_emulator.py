"""The emulator notices what the other tests rely on it to notice."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from tests.emulated.gpu.sdpa import recorded_backends
from tests.emulated.gpu.timeline import recorded_waits
from tests.emulated.twins import emulating

pytestmark = pytest.mark.ranks(2)


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype, device=torch.device("cuda", dist.get_rank()))


def on_own_gpu(card="h100"):
    with emulating(card):
        torch.cuda.set_device(dist.get_rank())
    return emulating(card)


WAITS = {
    "item": (1, lambda: ones(2).sum().item()),
    "tolist": (1, lambda: ones(2).tolist()),
    "pageable": (1, lambda: torch.ones(2).to("cuda", non_blocking=True)),
    "pinned": (0, lambda: torch.ones(2).pin_memory().to("cuda", non_blocking=True)),
    "literal": (1, lambda: torch.tensor([1.0], device="cuda")),
    "mask": (1, lambda: ones(2)[ones(2) > 0]),
    "host index": (1, lambda: ones(2)[torch.tensor([0])]),
    "repeats": (1, lambda: ones(2).repeat_interleave(ones(2).long())),
    "arithmetic": (0, lambda: (ones(2, 2) @ ones(2, 2)).softmax(0) * torch.tensor(2.0)),
}


@pytest.mark.parametrize("name", WAITS)
def test_waits_are_counted_where_they_happen(name):
    count, work = WAITS[name]
    with on_own_gpu(), recorded_waits() as waits:
        work()
    assert [wait.place.partition(":")[0] for wait in waits] == ["emulated/test_emulator.py"] * count


def test_a_download_arrives_only_with_a_wait():
    with on_own_gpu():
        on_host, copied = ones(2).to("cpu", non_blocking=True), torch.cuda.Event()
        copied.record()
        assert on_host.isnan().all()
        assert not copied.query()
        copied.synchronize()
        assert on_host.tolist() == [1, 1]


def varlen(width, dtype=torch.bfloat16, longest=4):
    tokens, starts = ones(4, 2, width, dtype=dtype), torch.tensor([0, 4], dtype=torch.int32, device="cuda")
    return varlen_attn(tokens, tokens, tokens, starts, starts, longest, longest, window_size=(-1, 0))


def scaled_mm(width, by_column=True):
    left, right = (ones(rows, width, dtype=torch.float8_e4m3fn) for rows in (3, 16))
    scales = ones(3, 1, dtype=torch.float32), ones(1, 16, dtype=torch.float32)
    return torch._scaled_mm(left, right.T if by_column else right, *scales, out_dtype=torch.bfloat16)


def grouped_mm(width):
    return torch._grouped_mm(ones(4, width), ones(1, 8, width).mT, ones(1, dtype=torch.int32) * 4)


def fused_step():
    parameter = ones(2, 3)
    parameter.grad = ones(3, 2).T
    torch.optim.AdamW([parameter], fused=True).step()


REFUSED = {
    "same device": lambda: ones(2) + torch.ones(2),
    "another rank's GPU": lambda: torch.ones(2, device="cuda:5"),
    "fp16 and bf16": lambda: varlen(8, torch.float32),
    "up to 256": lambda: varlen(264),
    "max_seqlen": lambda: varlen(8, longest=3),
    "divisible by 16": lambda: scaled_mm(24),
    "column-major": lambda: scaled_mm(16, by_column=False),
    "multiple of 16 bytes": lambda: grouped_mm(20),
    "device, and layout": fused_step,
}


@pytest.mark.parametrize("message", REFUSED)
def test_kernels_refuse_what_real_ones_do(message):
    with on_own_gpu(), pytest.raises(RuntimeError, match=message):
        REFUSED[message]()


@pytest.mark.parametrize(
    ("card", "dtype", "key_heads", "backend"),
    [
        ("h100", torch.bfloat16, 2, "cudnn"),
        ("a100", torch.bfloat16, 2, "flash"),
        ("t4", torch.float32, 4, "efficient"),
        ("t4", torch.bfloat16, 4, "math"),
        ("h100", torch.float32, 2, "math"),
    ],
)
def test_sdpa_chooses_as_cuda_does(card, dtype, key_heads, backend):
    with on_own_gpu(card), recorded_backends() as chosen:
        inputs = [ones(1, heads, 5, 8, dtype=dtype) for heads in (4, key_heads, key_heads)]
        scaled_dot_product_attention(*inputs, enable_gqa=True)
        assert chosen == {backend}
        if backend == "math":
            fused = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
            with sdpa_kernel(fused), pytest.raises(RuntimeError, match="No available kernel"):
                scaled_dot_product_attention(*inputs, enable_gqa=True)
