"""The checks that a run makes on its devices before it reads a weight."""

import io
from contextlib import redirect_stderr
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from shardplan import ShardplanError
from shardplan.runtime.parallel.control import from_every_rank
from shardplan.runtime.parallel.ranks import join_ranks
from shardplan.schemas import codes
from shardplan.training import loop
from shardplan.training.device_checks import check_devices, with_fallback
from tests.emulated import faults
from tests.emulated.gpu import cards, flash
from tests.emulated.twins import (
    EXPERT,
    OFFLOAD,
    QLORA,
    RECOMPUTE,
    TENSOR,
    Job,
    assert_matches_twin,
    cases,
    on_its_card,
    run_plan,
    tracing_all,
)
from tests.jobs import LORA

pytestmark = pytest.mark.ranks(2)
COMPILE = {"compile": True}


def checked(plan, folder):
    """The plan to run, which must be the same on every rank, and what the first rank said."""
    with redirect_stderr(io.StringIO()) as said:
        result = check_devices(plan, folder, join_ranks(plan), run_tokens=10**12)
    plans, texts = zip(*from_every_rank(lambda: (result, said.getvalue())), strict=True)
    assert all(each == result for each in plans)
    return result, texts[0]


SOUND = {
    "experts": Job("qwen3_moe", EXPERT),
    "flex": Job("gpt_oss", EXPERT),
    "t4": Job("mistral", card="t4", precision="fp32"),
    "compiled": Job("llama", train=COMPILE | RECOMPUTE),
}
SOUND_BUT_SLOW = {
    "fp8": Job("llama", precision="fp8"),
    "soft cap": Job("gemma2"),
    "wide heads": Job("wide_heads"),
    "narrow values": Job("latent"),
    "compiled tensor": Job("qwen3", TENSOR, train=COMPILE),
    "compiled expert": Job("sparse_moe", EXPERT, train=COMPILE | RECOMPUTE),
    "compiled qlora": Job("llama", adapter=QLORA, train=COMPILE),
    "compiled dropout": Job("llama", adapter=LORA | {"dropout": 0.2}, train=COMPILE | RECOMPUTE),
    "compiled offload": Job("llama", sharding=OFFLOAD, train=COMPILE),
    "compiled flex": Job("gpt_oss", train=COMPILE),
    "compiled fp8": Job("llama", precision="fp8", train=COMPILE),
}


@pytest.mark.parametrize("name", cases(SOUND, SOUND_BUT_SLOW))
def test_sound_kernels_pass_in_silence(name, tmp_path):
    job = (SOUND | SOUND_BUT_SLOW)[name]
    with on_its_card(job, tmp_path) as plan, flash.third_version_installed(), tracing_all(plan):
        result, said = checked(plan, tmp_path)
    assert (said, result) == ("", plan)
    if job.train.get("compile"):
        assert "compiled_blocks" in [each.kernel for each in plan.device_checks.fallbacks]


LLAMA = Job("llama")
WRONG = {
    "on one rank": (LLAMA, partial(faults.varlen_ignores_bounds, rank=1), "varlen failed its test: on rank 1"),
    "in backward": (LLAMA, faults.varlen_loses_a_key_gradient, "varlen failed its test: on rank 0, its key gradient"),
    "raises": (LLAMA, faults.varlen_raises, "varlen failed its test: on rank 0, RuntimeError: no kernel image"),
    "empty experts": (Job("qwen3_moe"), faults.empty_experts_get_a_gradient, "grouped_experts failed its test"),
}
WRONG_BUT_SLOW = {
    "ignores bounds": (LLAMA, faults.varlen_ignores_bounds, "varlen failed its test: on rank 0, its output"),
    "flex": (Job("gpt_oss"), faults.flex_skips_full_blocks, "flex failed its test: on rank 0, its output"),
    "compiler": (Job("llama", train=COMPILE), faults.compiler_doubles_gradients, "compiled_blocks failed its test"),
}


@pytest.mark.parametrize("name", cases(WRONG, WRONG_BUT_SLOW))
def test_a_wrong_kernel_is_replaced_on_every_rank(name, tmp_path):
    job, fault, warning = (WRONG | WRONG_BUT_SLOW)[name]
    if job.train.get("compile"):
        torch.compiler.reset()  # or the sound graphs of another test would be found
    with on_its_card(job, tmp_path) as plan, fault():
        result, said = checked(plan, tmp_path)
        assert warning in said
        assert said.count("warning") == 1
        instead = next(each.instead for each in plan.device_checks.fallbacks if warning.startswith(each.kernel))
        assert result == with_fallback(with_fallback(plan, "FA2"), instead)
        assert_matches_twin(job, result, tmp_path)
    if job.train.get("compile"):
        torch.compiler.reset()


def test_a_wrong_flash_attention_3_gives_way_to_torchs_own(tmp_path):
    with on_its_card(LLAMA, tmp_path) as plan, flash.third_version_installed(), faults.flash_3_doubles_a_gradient():
        result, said = checked(plan, tmp_path)
        assert "FA3 failed its test: on rank 0, its query gradient" in said
        assert result == with_fallback(plan, "FA2") != plan
        assert_matches_twin(LLAMA, result, tmp_path)


def test_a_missing_flash_attention_3_and_another_card_are_mentioned(tmp_path):
    with on_its_card(LLAMA, tmp_path) as plan, cards.using("a100"):
        result, said = checked(plan, tmp_path)
    assert result == with_fallback(plan, "FA2")
    assert "FA3 is not installed" in said
    assert "has compute capability 8.0, and the plan is for 9.0" in said


def second_rank_has(card, **changes):
    return cards.using(card, **changes) if dist.get_rank() == 1 else cards.using("h100")


def assert_stops_before_loading(plan, folder, code, cause):
    with patch.object(loop, "apply_plan") as loading, pytest.raises(ShardplanError, match=cause) as raised:
        loop.train(plan, folder)
    assert [each.code for each in raised.value.diagnostics] == [code.at("", "", "").code]
    assert not loading.called


STOPS = {
    "small card": (LLAMA, partial(second_rank_has, "h100", total_bytes=2**20), codes.WRONG_DEVICE, "and rank 1's"),
    "busy card": (LLAMA, partial(second_rank_has, "h100", taken_bytes=80 * cards.GIB), codes.WRONG_DEVICE, "0.0 free"),
    "t4": (LLAMA, partial(second_rank_has, "t4"), codes.WRONG_DEVICE, "rank 1's Tesla T4.* has no bf16"),
    "collective": (LLAMA, partial(faults.all_reduce_loses_an_element, 1), codes.COLLECTIVE_FAILED, "wrong result"),
    "fp8": (Job("llama", precision="fp8"), faults.fp8_ignores_a_scale, codes.KERNEL_FAILED, "fp8 failed its test"),
}


@pytest.mark.parametrize("name", STOPS)
def test_a_wrong_device_stops_the_run(name, tmp_path):
    job, fault, code, cause = STOPS[name]
    with on_its_card(job, tmp_path):
        plan = run_plan(job, tmp_path)
        with fault():
            assert_stops_before_loading(plan, tmp_path, code, cause)


def test_a_fallback_that_does_not_fit_stops_the_run(tmp_path):
    job = Job("gpt_oss", EXPERT)
    with on_its_card(job, tmp_path):
        plan = run_plan(job, tmp_path, max_length=64)
        assert next(each.extra_bytes for each in plan.device_checks.fallbacks if each.kernel == "flex")
        with second_rank_has("h100", total_bytes=plan.memory.needed_bytes), faults.flex_skips_full_blocks():
            assert_stops_before_loading(plan, tmp_path, codes.KERNEL_FAILED, "flex failed its test.*eager would need")
