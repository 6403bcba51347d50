"""Blocks that are split along the sequence, and an embedding that is split by vocabulary, against one process."""

from contextlib import nullcontext

import pytest
import torch
from torch.distributed.tensor import Shard
from torch.nn.functional import cross_entropy

from shardplan import apply_plan
from shardplan.runtime.compat.torch import whole
from tests.jobs import CONFIGS, LORA, assert_matches_one_process, plan_for, share_model

TENSOR, EXPERT = {"tensor": 2}, {"tensor": 2, "expert": 2}
RECOMPUTE = {"activation_checkpointing": True}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 16}
# gpt-oss declares no styles for its blocks.
ATTENTION = "model.layers.*.self_attn"
BY_HEADS = {f"{ATTENTION}.{name}": "colwise" for name in ("q_proj", "k_proj", "v_proj", "sinks")}
BY_HEADS |= {f"{ATTENTION}.o_proj": "rowwise", ATTENTION: "local_params"}


def like_llama(model_type, **changes):
    return CONFIGS["tied_llama"] | {"model_type": model_type, "head_dim": 8, "tie_word_embeddings": False} | changes


DEEPSEEK = like_llama("deepseek_v3", first_k_dense_replace=1, num_key_value_heads=4, **LATENT, **ROUTED)
HYBRID = like_llama("lfm2", layer_types=["conv", "full_attention"], block_auto_adjust_ff_dim=False)
DELTA = {"layer_types": ["linear_attention", "full_attention"], "num_experts": 8, "num_experts_per_tok": 2}
MAMBA = {"layers_block_type": ["linear_attention", "full_attention", "mlp"], "num_hidden_layers": 3}
TIED_LORA = LORA | {"variant": "nemo", "weight_tying": True, "targets": ["attention"]}
CASES = {
    "gemma2": ("gemma2", TENSOR, {}),
    "gemma3": (like_llama("gemma3_text", tie_word_embeddings=True, pad_token_id=200), TENSOR, {}),
    "olmo2": (like_llama("olmo2"), TENSOR, {"train": RECOMPUTE}),
    "cohere": (like_llama("cohere", use_qk_norm=False), TENSOR, {}),
    "phi3": (like_llama("phi3"), TENSOR, {}),
    "phi3-lora": (like_llama("phi3"), TENSOR, {"adapter": LORA}),
    "phi3-ia3": (like_llama("phi3"), TENSOR, {"adapter": {"scheme": "ia3"}}),
    "qwen3_moe": ("qwen3_moe", TENSOR, {"train": {"router_loss": {}}}),
    "qwen3_moe-bottleneck": ("qwen3_moe", EXPERT, {"adapter": {"scheme": "adapter"}}),
    "qwen3_moe-lora": ("qwen3_moe", EXPERT, {"adapter": LORA, "train": RECOMPUTE}),
    "gpt_oss": ("gpt_oss", EXPERT, {"sharding": {"tensor": BY_HEADS}}),
    "deepseek_v3": (DEEPSEEK, EXPERT, {}),
    "deepseek_v3-lora": (DEEPSEEK, TENSOR, {"adapter": LORA}),
    "lfm2": (HYBRID, TENSOR, {}),
    "qwen3_next": (like_llama("qwen3_next", **DELTA), TENSOR, {}),
    "nemotron_h": (like_llama("nemotron_h", **MAMBA), TENSOR, {}),
    "llama4": (like_llama("llama4_text", num_local_experts=8, intermediate_size_mlp=48), TENSOR, {}),
    "gpt_neox": (like_llama("gpt_neox", num_key_value_heads=4), TENSOR, {}),
    "ia3": ("llama", TENSOR, {"adapter": {"scheme": "ia3"}}),
    "bottleneck": ("llama", TENSOR, {"adapter": {"scheme": "adapter", "norm_position": "pre"}}),
    "ptuning": ("llama", TENSOR, {"adapter": {"scheme": "ptuning"}}),
    **{
        f"position-{strategy}": ("llama", TENSOR, {"adapter": TIED_LORA | {"position_strategy": strategy}})
        for strategy in ("add", "biasadd", "mlpconcat")
    },
}
QUICK = ("phi3-lora", "deepseek_v3")


def require_split(plan):
    assert plan.layout.sequence and plan.layout.sequence.scattering, plan.decisions
    return plan


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in CASES]
)
def test_matches_one_process(name):
    model, parallel, sections = CASES[name]
    assert_matches_one_process(model, parallel, edit=require_split, **sections)


@pytest.mark.ranks(2)
def test_matches_one_process_when_turned_off():
    def require_whole(plan):
        assert plan.layout.sequence is None
        return plan

    assert_matches_one_process("qwen3", TENSOR, edit=require_whole, adapter=LORA, sharding={"sequence_parallel": False})


def ids_of(rows, length):
    return (torch.arange(rows * length).view(rows, length) * 37 + 5) % 256


def loss_of(model, ids):
    output = model(input_ids=ids, use_cache=False, output_hidden_states=True)
    loss = cross_entropy(output.logits.flatten(0, 1), ids.flatten())
    return loss + sum(states.square().mean() for states in output.hidden_states)


@pytest.mark.ranks(2)
def test_a_users_own_loop_sees_whole_outputs(tmp_path):
    plain = share_model(tmp_path / "model", "qwen3_moe")
    sharded = apply_plan(require_split(plan_for(tmp_path, EXPERT)), tmp_path)
    asked = {"output_hidden_states": True, "output_router_logits": True}
    with sharded.evaluating():
        for shape in ((1, 1), (1, 2), (1, 3), (2, 1), (3, 5)):
            found, expected = (model(input_ids=ids_of(*shape), **asked) for model in (sharded.module, plain))
            for key in ("logits", "hidden_states", "router_logits"):
                torch.testing.assert_close(found[key], expected[key], atol=1e-4, rtol=1e-4)
        prompts, settings = ids_of(3, 3), {"max_new_tokens": 4, "do_sample": False}
        assert torch.equal(sharded.module.generate(prompts, **settings), plain.generate(prompts, **settings))
        with pytest.raises(ValueError, match="sequence_parallel: false"):
            sharded.module.model.layers[0].mlp(torch.zeros(2, 7, 32))


@pytest.mark.ranks(2)
def test_blocks_are_recomputed_after_a_later_forward_pass_of_other_sizes(tmp_path):
    plain = share_model(tmp_path / "model", "llama")
    sharded = apply_plan(require_split(plan_for(tmp_path, TENSOR, train=RECOMPUTE)), tmp_path)
    with sharded.micro_batch():
        for model in (sharded.module, plain):
            (loss_of(model, ids_of(3, 5)) + loss_of(model, ids_of(1, 1))).backward()
    for name, parameter in plain.named_parameters():
        found = whole(sharded.parameters[name].grad, sharded.ranks.device)
        torch.testing.assert_close(found, parameter.grad, atol=1e-5, rtol=1e-4, msg=name)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("is_wrapped", [True, False])
def test_partial_gradients_are_summed_once_if_no_micro_batch_or_each_says_it_is_the_last(tmp_path, is_wrapped):
    plain = share_model(tmp_path / "model", "llama")
    sharded = apply_plan(require_split(plan_for(tmp_path, TENSOR)), tmp_path)
    for ids in (ids_of(1, 5), ids_of(2, 3)):
        loss_of(plain, ids).backward()
        with sharded.micro_batch() if is_wrapped else nullcontext():
            loss_of(sharded.module, ids).backward()
    expected = torch.nn.utils.get_total_norm([each.grad for each in plain.parameters()])
    assert sharded.step() == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "adapter", [LORA | {"dropout_position": "post"}, {"scheme": "adapter"}], ids=["lora", "adapter"]
)
def test_dropout_on_a_share_draws_the_masks_of_the_unsplit_model(tmp_path, adapter):
    share_model(tmp_path / "model", "llama")
    gradients = []
    for is_split in (True, False):
        plan = plan_for(tmp_path, TENSOR, adapter=adapter | {"dropout": 0.5}, sharding={"sequence_parallel": is_split})
        sharded = apply_plan(plan, tmp_path)
        sharded.begin_step(1)
        with sharded.micro_batch():
            loss_of(sharded.module.train(), ids_of(2, 4)).backward()
        gradients.append({name: whole(each.grad, sharded.ranks.device) for name, each in sharded.trainable.items()})
    assert any(each.any() for each in gradients[0].values())
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


@pytest.mark.ranks(2)
def test_an_embedding_makes_the_gradient_of_its_own_rows_only(tmp_path):
    plain = share_model(tmp_path / "model", "llama", pad_token_id=200)
    embedding = apply_plan(plan_for(tmp_path, TENSOR), tmp_path).module.get_input_embeddings()
    ids = torch.tensor([[0, 127, 128, 200, 72, 255, 0]])
    found, expected = (
        torch.autograd.grad(each(ids).square().sum(), each.weight)[0]
        for each in (embedding, plain.get_input_embeddings())
    )
    assert found.placements == (Shard(0),)
    torch.testing.assert_close(found.full_tensor(), expected)
    with pytest.raises(IndexError):
        embedding(torch.tensor([[256]]))
