"""The preference objectives against each paper's formula in one plain process, gradient by gradient."""

import math
from itertools import product

import pytest

from tests.jobs import LORA, assert_matches_one_process
from tests.training.test_hybrid import HYBRIDS

OBJECTIVES = {
    "dpo": {"name": "dpo", "beta": 0.3, "label_smoothing": 0.1, "sft_weight": 0.2},
    "orpo": {"name": "orpo", "beta": 2},
    "simpo": {"name": "simpo"},
    "kto": {"name": "kto", "beta": 0.5, "undesirable_weight": 1.5},
    "reward": {"name": "reward", "center_weight": 0.1},
}
LAYOUTS = ({"shard": 3}, {"tensor": 2}, {"shard": 2, "expert": 2}, {"context": 2}, {"pipeline": 2})
DPO = OBJECTIVES["dpo"]


def case(model, parallel, objective, label="", slow=False, **sections):
    ranks = math.prod(degree for axis, degree in parallel.items() if axis != "expert")
    parts = [objective["name"], *(f"{axis}{degree}" for axis, degree in parallel.items()), label]
    marks = [pytest.mark.ranks(ranks), *([pytest.mark.slow] if slow else [])]
    sections = {"objective": objective, **sections}
    return pytest.param(model, parallel, sections, marks=marks, id="-".join(filter(None, parts)))


def every_layout():
    """Each objective is quick on two layouts, and each layout for two objectives: one in full, and one with LoRA."""
    for (row, objective), (column, parallel), has_lora in product(
        enumerate(OBJECTIVES.values()), enumerate(LAYOUTS), (False, True)
    ):
        models = ("qwen3_moe", "granitemoe") if "expert" in parallel else ("llama", "tied_llama")
        adapter = {"adapter": LORA} if has_lora else {}
        is_slow = column != (row + has_lora) % len(LAYOUTS)
        yield case(models[row % 2], parallel, objective, "lora" * has_lora, slow=is_slow, **adapter)


@pytest.mark.parametrize(
    ("model", "parallel", "sections"),
    [
        *every_layout(),
        case("llama", {"shard": 2}, {"name": "dpo", "loss": "ipo"}, "ipo"),
        case(
            "llama",
            {"shard": 2},
            {"name": "dpo", "loss": "ipo", "length_normalized": True},
            "mean",
            slow=True,
            adapter=LORA,
        ),
        case("gemma2", {"shard": 2}, DPO, "window-and-cap", train={"activation_checkpointing": True}),
        case("gpt_oss", {"replicate": 2}, DPO, "sinks", slow=True, train={"activation_checkpointing": "selective"}),
        case(
            "gpt2", {"shard": 2}, DPO, "position-table", slow=True, sharding={"units": {"lm_head": "free_full_weight"}}
        ),
        case("bloom", {"shard": 2}, DPO, "padded"),
        case("bloom", {"shard": 2}, OBJECTIVES["reward"], "padded"),
        case("qwen3_moe", {"shard": 2}, DPO, "balance", train={"router_loss": {}}),
        case("llama", {"shard": 2}, DPO, "ptuning", slow=True, adapter={"scheme": "ptuning", "virtual_tokens": 3}),
        case("llama", {"shard": 2}, OBJECTIVES["reward"], "head-alone", slow=True, adapter={"scheme": "mlp_head"}),
        case(
            "llama",
            {"pipeline": 2},
            OBJECTIVES["kto"],
            "interleaved",
            slow=True,
            sharding={"pipeline_schedule": "interleaved"},
            changes={"num_hidden_layers": 7},
        ),
        case("llama", {"pipeline": 2, "context": 2}, OBJECTIVES["kto"], slow=True),
        case("tied_llama", {"shard": 2, "tensor": 2}, DPO, "qlora", slow=True, adapter={**LORA, "scheme": "qlora"}),
        *(case(config, {"shard": 2}, DPO, name, slow=at > 0) for at, (name, config) in enumerate(HYBRIDS.items())),
    ],
)
def test_each_objective_matches_one_process(model, parallel, sections):
    assert_matches_one_process(model, parallel, **sections)
