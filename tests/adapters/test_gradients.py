"""Every scheme, sharded, against one plain process, gradient by gradient."""

import math

import pytest

from tests.adapters.models import HEAD, IA3, MODELS, NEMO, PTUNING, QLORA, SELECTIVE, bottleneck, label_of, lora, tied
from tests.jobs import assert_matches_one_process

SHARD, REPLICATE, TENSOR, EXPERT = {"shard": 2}, {"replicate": 2}, {"tensor": 2}, {"shard": 2, "expert": 2}
RECOMPUTE = {"train": {"activation_checkpointing": True}}
SCHEMES = (
    NEMO,
    lora(dora=True, rslora=True),
    tied("mlpconcat", variant="nemo"),
    QLORA,
    IA3,
    PTUNING,
    bottleneck(weight_tying=True, position_strategy="concat"),
    SELECTIVE,
    [HEAD, lora()],
)


def case(model, parallel, adapter, slow=False, **sections):
    ranks = pytest.mark.ranks(math.prod(degree for axis, degree in parallel.items() if axis != "expert"))
    name = "-".join([model, *(f"{axis}{degree}" for axis, degree in parallel.items()), label_of(adapter), *sections])
    marks = [ranks, pytest.mark.slow] if slow else [ranks]
    return pytest.param(model, parallel, {"adapter": adapter, **sections}, marks=marks, id=name)


@pytest.mark.parametrize(
    ("model", "parallel", "sections"),
    [
        *(case("tied_llama", parallel, adapter) for adapter in SCHEMES for parallel in (SHARD, REPLICATE)),
        *(case("llama", TENSOR, adapter) for adapter in (NEMO, IA3, tied("add"), tied("biasadd"))),
        case("llama", TENSOR, [PTUNING, bottleneck(norm_position="post"), IA3, tied("concat")]),
        *(case(model, TENSOR, [lora(), IA3]) for model in ("phi3", "neox")),
        case("deepseek", {"tensor": 2, "expert": 2}, [NEMO, IA3]),
        case("granitemoe", EXPERT, lora()),
        case("gpt_oss", EXPERT, [lora(rank=3), bottleneck()], **RECOMPUTE),
        case("qwen3_moe", EXPERT, [QLORA, IA3]),
        case("llama", TENSOR, [HEAD | {"out_features": 1}, IA3]),
        case("gemma2", SHARD, HEAD),
        case("bloom", SHARD, [HEAD, PTUNING], slow=True),
        case("llama4", SHARD, lora()),
        case("gpt2", SHARD, [QLORA | {"dora": True}, PTUNING], **RECOMPUTE),
        case("qwen3", SHARD, tied(None, layers=[1]), **RECOMPUTE),
        case("qwen3", TENSOR, SELECTIVE, slow=True),
        case("qwen3_moe", EXPERT, [PTUNING, HEAD, SELECTIVE | {"targets": ["mlp"], "layers": [1]}], slow=True),
        case("bloom", SHARD, [PTUNING, IA3], slow=True),
        case("llama", REPLICATE, QLORA, slow=True, sharding={"cpu_offload": True}),
        case("qwen3_moe", {"shard": 2, "tensor": 2, "expert": 2}, [NEMO, IA3], slow=True),
        case("qwen3_moe", {"replicate": 2, "shard": 2, "expert": 2}, lora(), slow=True),
        case("neox", {"shard": 2, "tensor": 2}, [tied("biasadd"), IA3], slow=True),
    ],
)
def test_matches_one_process(model, parallel, sections):
    assert_matches_one_process(MODELS[model], parallel, **sections)
