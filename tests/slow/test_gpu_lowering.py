"""Compiles GPU plans to an H100's machine code, without a GPU. No kernel runs.

Each case has a process of its own, since describing the GPU changes torch for good.
"""

import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch._dynamo.utils import counters

from shardplan.runtime.compat.torch import unset_fake_temporarily
from tests.jobs import LORA, write_config
from tests.ranks import run

# First a rank's filler. The others lie on either side of the sizes at which Inductor changes its mind.
LENGTHS = [(2,), (100, 28), (1, 1, 700), (2048, 2048), (2048,) * 5]
SIZES = {"vocab_size": 32000, "num_hidden_layers": 4, "max_position_embeddings": 4096, "hidden_size": 1024}
DENSE = SIZES | {"intermediate_size": 2816, "num_attention_heads": 8}
CHECKPOINTED = {"activation_checkpointing": True}
# By name: the model, its sizes, the spec's sections, and how many graphs it has besides the two of the loss.
JOBS = {
    "full": ("tied_llama", DENSE, {}, 1),
    "lora": ("llama", DENSE, {"adapter": LORA | {"rank": 16, "dropout": 0.1}, "train": CHECKPOINTED}, 2),
    "qlora": ("tied_llama", DENSE, {"adapter": LORA | {"rank": 16, "scheme": "qlora"}}, 2),
    "experts": ("qwen3_moe", DENSE | {"head_dim": 128, "moe_intermediate_size": 768}, {"train": CHECKPOINTED}, 1),
}
# By name: the width of a head, the soft cap, and whether there are sinks.
FLEX = {"sinks": (64, None, True), "soft_cap": (256, 50.0, False), "wide_heads": (512, None, False)}


def attend(width, soft_cap, has_sinks, lengths):
    from benchmarks.described_gpu import DEVICE
    from shardplan.training.kernels import flex_attention
    from shardplan.training.kernels.attention import PackedAttention

    def leaf(*shape):
        return torch.empty(shape, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)

    inputs = [leaf(1, sum(lengths), heads, width).transpose(1, 2) for heads in (8, 2, 2)]
    attention = PackedAttention("flex")
    attention.begin(lengths, DEVICE)
    # Its size depends on values, which fake tensors lack.
    first_visible = unset_fake_temporarily()(flex_attention._first_visible)
    with patch.object(flex_attention, "_first_visible", first_visible):
        output, _ = attention(None, *inputs, softcap=soft_cap, s_aux=leaf(8) if has_sinks else None)
    output.backward(torch.empty_like(output))


def lower(name, folder):
    from benchmarks.described_gpu import H100, describe_gpu, lowering_only
    from benchmarks.traffic import fake_training, plan_on_h100

    graphs = 1
    if name in JOBS:
        model, sizes, sections, blocks = JOBS[name]
        plan, graphs = plan_on_h100(write_config(folder, model, **sizes), **sections), blocks + 2
        assert plan.layout.compiled
    describe_gpu()
    with lowering_only() as lowerings:
        step = fake_training(plan) if name in JOBS else partial(attend, *FLEX[name])
        for lengths in LENGTHS:
            step(lengths)
    assert (counters["stats"]["unique_graphs"], dict(counters["graph_break"])) == (graphs, {}), counters
    if name in JOBS:
        assert any("online_softmax" in graph.code for graph in lowerings.graphs)
    for graph in lowerings.graphs:
        shared_bytes = graph.compile_kernels()
        print(name, len(shared_bytes), "kernels, with up to", max(shared_bytes.values()), "bytes of shared memory")
        assert max(shared_bytes.values()) <= H100.shared_memory_per_block_optin, shared_bytes


@pytest.mark.slow
@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
@pytest.mark.parametrize("name", [*JOBS, *FLEX])
def test_it_compiles_for_an_h100_once_for_all_lengths(tmp_path, name):
    command = [sys.executable, "-m", "tests.slow.test_gpu_lowering", name, tmp_path]
    result = run(command, timeout=900, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 0, result.stderr[-4000:]


if __name__ == "__main__":
    lower(sys.argv[1], Path(sys.argv[2]))
