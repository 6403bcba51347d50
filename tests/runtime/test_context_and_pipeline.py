"""Context and pipeline parallelism against one plain, unpacked transformers process, gradient by gradient."""

import math
from itertools import product

import pytest

from tests.jobs import LORA, assert_matches_one_process

DEEP = {"num_hidden_layers": 7}
ATTENTION_LORA = {**LORA, "targets": ["attention"]}
RECOMPUTE = {"activation_checkpointing": True}
BALANCE = {"router_loss": {}}
INTERLEAVED = {"pipeline_schedule": "interleaved"}


def case(model, parallel, label="", slow=False, **sections):
    ranks = math.prod(degree for axis, degree in parallel.items() if axis != "expert")
    name = "-".join([model, *(f"{axis}{degree}" for axis, degree in parallel.items()), *filter(None, [label])])
    if "pipeline" in parallel:
        sections = {"changes": {"n_layer": 7} if model in ("gpt2", "bloom") else DEEP} | sections
    marks = [pytest.mark.ranks(ranks), *([pytest.mark.slow] if slow else [])]
    return pytest.param(model, parallel, sections, marks=marks, id=name)


def in_full_and_with_lora(*layouts):
    """On untied and tied models. Two of each layout's four cases are among the slow tests."""
    for parallel, is_tied, has_lora in product(layouts, (False, True), (False, True)):
        models = ("qwen3_moe", "granitemoe") if "expert" in parallel else ("llama", "tied_llama")
        adapter = {"adapter": ATTENTION_LORA if "expert" in parallel else LORA} if has_lora else {}
        yield case(models[is_tied], parallel, "lora" * has_lora, slow=is_tied == has_lora, **adapter)


@pytest.mark.parametrize(
    ("model", "parallel", "sections"),
    [
        *in_full_and_with_lora(
            {"context": 2},
            {"context": 4},
            {"context": 2, "shard": 2},
            {"context": 2, "tensor": 2},
            {"context": 2, "shard": 2, "expert": 2},
        ),
        case("llama", {"context": 3}, "uneven-heads"),
        case("gemma2", {"context": 4}, "window-and-cap", train=RECOMPUTE),
        case("gpt_oss", {"context": 3}, "sinks"),
        case("gpt2", {"context": 2}),
        case("qwen3_moe", {"context": 2, "expert": 2}, "balance", train=BALANCE),
        case("qwen3", {"context": 2, "replicate": 2}, "ignored", sharding={"ignore": ["model.norm"]}),
        case("llama", {"context": 2}, "scores", adapter=[LORA, {"scheme": "mlp_head", "out_features": 3}]),
    ],
)
def test_context_matches_one_process(model, parallel, sections):
    assert_matches_one_process(model, parallel, **sections)


@pytest.mark.parametrize(
    ("model", "parallel", "sections"),
    [
        *in_full_and_with_lora(
            {"pipeline": 2},
            {"pipeline": 3},
            {"pipeline": 2, "shard": 2},
            {"pipeline": 2, "shard": 2, "expert": 2},
            {"pipeline": 2, "context": 2},
        ),
        case("tied_llama", {"pipeline": 3}, "interleaved", sharding=INTERLEAVED, train=RECOMPUTE),
        case("tied_llama", {"pipeline": 2, "shard": 2}, "interleaved", sharding=INTERLEAVED),
        case("llama", {"pipeline": 2, "shard": 2}, "deferred", sharding=INTERLEAVED | {"defer_reduction": True}),
        case("tied_llama", {"pipeline": 2, "tensor": 2}, train={"activation_checkpointing": "selective"}),
        case("tied_llama", {"pipeline": 2, "replicate": 2}, "offload", train={"activation_offload": True}),
        case("granitemoe", {"pipeline": 2, "shard": 2, "expert": 2}, "balance", train=RECOMPUTE | BALANCE),
        case("qwen3_moe", {"pipeline": 2}, "balance", sharding=INTERLEAVED, train=BALANCE),
        case("gpt2", {"pipeline": 2}),
        case("bloom", {"pipeline": 2}, "padded"),
        case("llama", {"pipeline": 3}, "only-the-last-stage", adapter={"scheme": "mlp_head", "out_features": 3}),
        case("tied_llama", {"pipeline": 2}, "only-the-first-stage", adapter={**LORA, "targets": ["embed_tokens"]}),
        case("tied_llama", {"pipeline": 2}, "qlora", adapter={**LORA, "scheme": "qlora"}),
    ],
)
def test_pipeline_matches_one_process(model, parallel, sections):
    assert_matches_one_process(model, parallel, **sections)
