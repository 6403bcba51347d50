"""GPU plans against their CPU twins, gradient by gradient."""

from unittest.mock import Mock

import pytest
from torch.distributed.fsdp import FSDPModule

from shardplan import apply_plan
from shardplan.training.objectives import objective_for
from shardplan.training.step import accumulate_gradients
from tests.emulated.faults import planted
from tests.emulated.gpu import flash, flash3
from tests.emulated.gpu.sdpa import recorded_backends
from tests.emulated.twins import (
    CONTEXT,
    EXPERT,
    OFFLOAD,
    PIPELINE,
    QLORA,
    RECOMPUTE,
    REPLICATE,
    SHARD,
    TENSOR,
    Job,
    as_installed,
    assert_matches_twin,
    cases,
    emulating,
    on_its_card,
    steps_for,
    tracing_all,
)
from tests.jobs import LORA, assert_matches_one_process

pytestmark = pytest.mark.ranks(2)
T4 = {"card": "t4", "precision": "fp32"}
COMPILE = {"compile": True}

# Each job, with the attention kernel that it is there for.
QUICK = {
    "full": (Job("llama"), "varlen"),
    "window": (Job("mistral", train=RECOMPUTE), "varlen"),
    "lora": (Job("llama", REPLICATE, adapter=LORA), "varlen"),
    "dora": (Job("llama", adapter=LORA | {"dora": True}), "varlen"),
    "qlora": (Job("llama", adapter=QLORA), "varlen"),
    "offload": (Job("llama", sharding=OFFLOAD), "varlen"),
    "tensor": (Job("mistral", TENSOR), "varlen"),
    "experts": (Job("qwen3_moe"), "varlen"),
    "expert, router loss": (Job("qwen3_moe", EXPERT, train={"router_loss": {"coefficient": 0.1}}), "varlen"),
    "sinks": (Job("gpt_oss", EXPERT), "flex"),
    "context": (Job("mistral", CONTEXT, train=RECOMPUTE), "varlen"),
    "pipeline": (Job("tied_llama", PIPELINE), "varlen"),
    "fp8": (Job("llama", precision="fp8"), "varlen"),
    "t4 window": (Job("mistral", **T4), "efficient"),
}
SLOW = {
    "narrow values": (Job("latent"), "varlen"),
    "attention dropout": (Job("gpt2"), "efficient"),
    "padded": (Job("bart"), "varlen"),
    "hybrid": (Job("convolving"), "varlen"),
    "tied": (Job("tied_llama"), "varlen"),
    "soft cap": (Job("gemma2"), "flex"),
    "wide heads": (Job("wide_heads"), "flex"),
    "no attention dropout": (Job("steady_gpt2"), "varlen"),
    "bloom": (Job("bloom"), "eager"),
    "mamba": (Job("mamba"), "eager"),
    "ptuning": (Job("llama", adapter={"scheme": "ptuning"}), "varlen"),
    "ia3": (Job("llama", adapter={"scheme": "ia3"}), "varlen"),
    "sgd": (Job("llama", train={"optimizer": {"name": "sgd", "momentum": 0.9}}), "varlen"),
    "offload lora": (Job("llama", REPLICATE, adapter=LORA, sharding=OFFLOAD), "varlen"),
    "offload tensor": (Job("qwen3", TENSOR, sharding=OFFLOAD), "varlen"),
    "offload expert": (Job("qwen3_moe", EXPERT, sharding=OFFLOAD), "varlen"),
    "tensor lora": (Job("tied_llama", TENSOR, adapter=LORA), "varlen"),
    "tensor expert": (Job("qwen3_moe", TENSOR | {"expert": 2}), "varlen"),
    "expert lora": (Job("granitemoe", EXPERT, adapter=LORA), "varlen"),
    "looped experts": (Job("odd_experts"), "varlen"),
    "fp32": (Job("llama", precision="fp32"), "efficient"),
    "fp8 lora": (Job("llama", precision="fp8", adapter=LORA), "varlen"),
    "fp8 compiled": (Job("llama", precision="fp8", train=COMPILE), "varlen"),
    "compiled": (Job("tied_llama", train=COMPILE | RECOMPUTE), "varlen"),
    "compiled tensor": (Job("qwen3", TENSOR, train=COMPILE), "varlen"),
    "compiled expert": (Job("qwen3_moe", EXPERT, train=COMPILE), "varlen"),
    "compiled qlora": (Job("llama", adapter=QLORA, train=COMPILE), "varlen"),
    "context sinks": (Job("gpt_oss", CONTEXT | {"expert": 2}), "flex"),
    "context soft cap": (Job("gemma2", CONTEXT), "flex"),
    "compiled context": (Job("llama", CONTEXT, train=COMPILE), "varlen"),
    "compiled pipeline": (Job("tied_llama", PIPELINE, train=COMPILE | RECOMPUTE), "varlen"),
    "offload pipeline": (Job("tied_llama", PIPELINE, sharding=OFFLOAD), "varlen"),
    "pipeline, router loss": (Job("qwen3_moe", PIPELINE, train={"router_loss": {"coefficient": 0.1}}), "varlen"),
    "t4 context": (Job("mistral", CONTEXT, **T4), "efficient"),
    "a100 experts": (Job("qwen3_moe", card="a100"), "varlen"),
    "t4 qlora": (Job("llama", adapter=QLORA, **T4), "efficient"),
    "t4 expert": (Job("sparse_moe", EXPERT, **T4), "efficient"),
    "t4 soft cap": (Job("gemma2", **T4), "eager"),
    "t4 narrow values": (Job("latent", **T4), "efficient"),
    "t4 padded": (Job("bart", **T4), "efficient"),
}
JOBS = QUICK | SLOW


@pytest.mark.parametrize("name", cases(QUICK, SLOW))
def test_matches_its_twin(name, tmp_path):
    job, attention = JOBS[name]
    with on_its_card(job, tmp_path) as plan, recorded_backends() as backends, tracing_all(plan):
        assert plan.forward.attention == attention
        assert (plan.forward.batching == "padded") == (job.model in ("bart", "bloom", "mamba"))
        assert_matches_twin(job, plan, tmp_path)
    # `math` stores every score, and `cudnn` stalls at each new length.
    assert backends <= {"flash", "efficient"}
    assert bool(backends) == (attention == "efficient")


def test_flash_attention_3_matches_the_twin(tmp_path):
    job, spy = Job("mistral"), Mock(wraps=flash3.backward)
    with on_its_card(job, tmp_path) as plan, flash.third_version_installed(), planted({"flash_attn_3::bwd": spy}):
        assert_matches_twin(job, plan, tmp_path)
    assert spy.called


@pytest.mark.parametrize("recompute", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_prefetching_around_experts_leaves_nothing_gathered(recompute, tmp_path):
    job = Job("qwen3_moe", EXPERT, train={"activation_checkpointing": recompute})
    with on_its_card(job, tmp_path) as plan:
        assert plan.backend.prefetches_experts
        assert_matches_twin(job, plan, tmp_path)
        sharded = apply_plan(as_installed(plan), tmp_path)
        # The first pass teaches FSDP the order in which it prefetches by itself.
        for step in steps_for(plan):
            accumulate_gradients(sharded, objective_for(sharded), step)
        for name, module in sharded.module.named_modules():
            for group in module._get_fsdp_state()._fsdp_param_groups if isinstance(module, FSDPModule) else ():
                assert group._all_gather_result is None, name
                assert not group.is_unsharded, name


@pytest.mark.parametrize(
    ("model", "parallel", "sections"),
    [
        ("llama", SHARD, {}),
        pytest.param("tied_llama", TENSOR, {"adapter": LORA}, marks=pytest.mark.slow),
        pytest.param("qwen3_moe", EXPERT, {"train": RECOMPUTE}, marks=pytest.mark.slow),
    ],
)
def test_cpu_plans_match_one_process_on_this_torch(model, parallel, sections):
    with emulating("h100"):
        assert_matches_one_process(model, parallel, **sections)
