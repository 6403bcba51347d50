"""The paths that the compiler takes only in bf16 or in long runs, forced in fp32 so that the oracle is exact."""

import pytest
import torch
import torch.distributed as dist

from shardplan import apply_plan
from shardplan.runtime.compat.torch import whole
from tests.jobs import LORA, assert_matches_one_process, plan_for, share_model, write_config


def as_on_a_cpu_in_bf16(plan):
    attention = "strips" if plan.forward.attention == "sdpa" else plan.forward.attention
    forward = plan.forward.model_copy(update={"attention": attention, "expert_rows": 32})
    return plan.model_copy(update={"forward": forward})


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("model", "parallel", "sections"),
    [
        ("mistral", {"shard": 2}, {"train": {"activation_checkpointing": True}}),
        ("qwen3", {"tensor": 2}, {}),
        ("gpt2", {"replicate": 2}, {"adapter": LORA}),
        ("granitemoe", {"shard": 2, "expert": 2}, {}),
        ("qwen3_moe", {"replicate": 2}, {"adapter": LORA}),
        ("gpt_oss", {"shard": 2, "expert": 2}, {"adapter": LORA}),
    ],
)
def test_strips_and_padded_experts_match_one_process(model, parallel, sections):
    assert_matches_one_process(model, parallel, edit=as_on_a_cpu_in_bf16, **sections)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("chosen", [(0, 1), (0, 7), (5, 6)])
def test_a_rank_whose_experts_get_no_token_keeps_up(tmp_path, chosen):
    plain = share_model(tmp_path / "model", "qwen3_moe").model.layers[0].mlp.experts
    sharded = apply_plan(plan_for(tmp_path, {"shard": 2, "expert": 2}), tmp_path)
    split, seeded = sharded.module.model.layers[0].mlp.experts, torch.Generator().manual_seed(0)
    tokens, weights = (torch.randn(2, 3, width, generator=seeded).requires_grad_() for width in (32, 2))
    index, rank = torch.tensor([chosen] * 3), dist.get_rank()

    sum(plain(tokens[each], index, weights[each]).sin().sum() for each in range(2)).backward()
    own = [each[rank].detach().requires_grad_() for each in (tokens, weights)]
    split(own[0], index, own[1]).sin().sum().backward()

    torch.testing.assert_close([each.grad for each in own], [tokens.grad[rank], weights.grad[rank]])
    for name, expected in plain.named_parameters():
        found = sharded.trainable[f"model.layers.0.mlp.experts.{name}"].grad
        torch.testing.assert_close(whole(found, found.device), expected.grad)


@pytest.mark.ranks(2)
def test_only_a_long_run_compiles(tmp_path):
    write_config(tmp_path / "model", "llama")
    plan = plan_for(tmp_path, {"shard": 2}, init="random")
    for tokens, is_compiled in ((plan.layout.compile_from_tokens - 1, False), (plan.layout.compile_from_tokens, True)):
        blocks = apply_plan(plan, tmp_path, run_tokens=tokens).module.model.layers
        assert [("forward" in vars(block)) for block in blocks] == [is_compiled] * 2
