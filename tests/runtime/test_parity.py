"""Every layout against one plain, unpacked transformers process, gradient by gradient."""

import pytest

from shardplan.schemas.mesh import Axis
from tests.jobs import LORA, assert_matches_one_process, verified

DENSE = ("llama", "tied_llama", "gpt2", "gemma2")
MOE = ("qwen3_moe", "granitemoe")


def case(model, parallel, label="", **sections):
    ranks = parallel.get("replicate", 1) * parallel.get("shard", 1) * parallel.get("tensor", 1)
    name = "-".join([model, *(f"{axis}{degree}" for axis, degree in parallel.items()), *filter(None, [label])])
    return pytest.param(model, parallel, sections, marks=pytest.mark.ranks(ranks), id=name)


def cases(models, *layouts):
    return [case(model, parallel) for model in models for parallel in layouts]


RECOMPUTE = {"activation_checkpointing": True}
DEFER = {"defer_reduction": True}
BALANCE = {"router_loss": {}}
FREE, KEEP = "free_full_weight", "keep_full_weight"


@pytest.mark.parametrize(
    ("model", "parallel", "sections"),
    [
        *cases(DENSE, {"shard": 2}, {"shard": 3}, {"replicate": 2}, {"replicate": 2, "shard": 2}),
        *cases(("qwen3", "tied_llama"), {"tensor": 2}, {"shard": 2, "tensor": 2}, {"replicate": 2, "tensor": 2}),
        *cases(
            MOE,
            {"shard": 2, "expert": 2},
            {"shard": 4, "expert": 2},
            {"replicate": 2, "shard": 2, "expert": 2},
            {"shard": 2, "tensor": 2, "expert": 4},
        ),
        *cases(("mistral", "gpt_oss", "bloom", "mamba"), {"shard": 2}),
        *cases(("qwen3_moe",), {"shard": 3}, {"tensor": 2, "expert": 2}, {"shard": 2, "tensor": 2, "expert": 2}),
        case("qwen3_moe", {"replicate": 2, "tensor": 2, "expert": 2}),
        case("qwen3_moe", {"tensor": 4, "expert": 2}, changes={"num_key_value_heads": 4}),
        *(case(model, {"shard": 2}, "lora", adapter=LORA) for model in ("tied_llama", "gpt2")),
        case("llama", {"replicate": 2}, "lora", adapter=LORA),
        case("llama", {"shard": 2, "tensor": 2}, "lora", adapter=LORA),
        case("llama", {"tensor": 2}, "lora-head", adapter={**LORA, "targets": ["lm_head", "mlp"]}),
        case("qwen3_moe", {"shard": 2, "tensor": 2, "expert": 4}, "lora", adapter={**LORA, "targets": ["attention"]}),
        case("gemma2", {"shard": 2}, "recompute", train=RECOMPUTE),
        case("llama", {"replicate": 2}, "lora-recompute", adapter=LORA, train=RECOMPUTE),
        case("granitemoe", {"shard": 2, "expert": 2}, "recompute-balance", train=RECOMPUTE | BALANCE),
        case("qwen3_moe", {"replicate": 2}, "balance", train=BALANCE),
        case("qwen3_moe", {"shard": 2, "tensor": 2, "expert": 4}, "balance", train=BALANCE),
        case("tied_llama", {"shard": 2}, "kept", sharding={"keep_gathered": True}, train=RECOMPUTE),
        case("llama", {"replicate": 2, "shard": 2}, "deferred", sharding=DEFER),
        case("llama", {"shard": 2}, "lora-deferred", adapter=LORA, sharding=DEFER),
        case("qwen3_moe", {"shard": 2, "tensor": 2, "expert": 2}, "deferred", sharding=DEFER),
        case("tied_llama", {"shard": 2}, "offload", sharding={"cpu_offload": True}),
        case("llama", {"replicate": 2}, "lora-offload", adapter=LORA, sharding={"cpu_offload": True}),
        case(
            "llama", {"shard": 2}, "ignored", sharding={"ignore": ["model.norm", "model.layers.*.mlp.up_proj.weight"]}
        ),
        case(
            "qwen3", {"shard": 2, "tensor": 2}, "ignored", sharding={"ignore": ["model.embed_tokens", "model.layers.0"]}
        ),
        case("llama", {"shard": 2}, "dims", sharding={"dims": {"lm_head.weight": 1}}),
        case("llama", {"shard": 2}, "inf-clip", train={"clip": {"norm_type": "inf"}}),
        case("tied_llama", {"shard": 2}, "free-head", sharding={"units": {"lm_head": FREE}}),
        case("tied_llama", {"shard": 2}, "nested", sharding={"units": {"model": FREE, "model.layers.*.mlp": KEEP}}),
    ],
)
def test_matches_one_process(model, parallel, sections):
    assert_matches_one_process(model, parallel, **sections)


@pytest.mark.ranks(2)
def test_weights_tied_across_blocks():
    config = {
        "model_type": "zamba2",
        "vocab_size": 256,
        "hidden_size": 32,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "n_mamba_heads": 4,
        "mamba_d_state": 8,
        "layers_block_type": ["hybrid", "linear_attention", "hybrid"],
    }

    def require_a_tie_in_the_root(plan):
        tied = {tie[0] for tie in plan.layout.ties}
        assert any(each.unit == "<root>" for each in plan.layout.parameters if each.name in tied)
        return plan

    assert_matches_one_process(config, {"shard": 2}, edit=require_a_tie_in_the_root)


@pytest.mark.ranks(4)
def test_a_wrong_divisor_is_found():
    def halve_expert_gradients(plan):
        units = tuple(
            unit.model_copy(update={"gradient_divisor": 2.0}) if Axis.EXPERT_SHARD in unit.axes else unit
            for unit in plan.layout.units
        )
        return plan.model_copy(update={"layout": plan.layout.model_copy(update={"units": units})})

    found = verified("qwen3_moe", {"shard": 4, "expert": 2}, edit=halve_expert_gradients)
    if found is not None:
        experts = [each.error for each in found if each.quantity == "gradient" and ".experts." in each.name]
        assert experts == pytest.approx([0.5] * 4, abs=0.05), experts
