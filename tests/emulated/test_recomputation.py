"""Selective checkpointing and offloaded activations on a GPU: the twin's gradients, and no wait for a copy."""

from unittest.mock import patch

import pytest

from shardplan.runtime import activation_offload
from tests.emulated.test_device_checks import checked
from tests.emulated.test_waits import waits_by_step
from tests.emulated.twins import (
    EXPERT,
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
SELECTIVE, OFFLOAD, COMPILE = {"activation_checkpointing": "selective"}, {"activation_offload": True}, {"compile": True}

QUICK = {"selective lora": Job("llama", adapter=LORA, train=SELECTIVE | OFFLOAD)}
SLOW = {
    "plain": Job("llama", train=OFFLOAD),
    "whole qlora": Job("llama", adapter=QLORA, train=RECOMPUTE | OFFLOAD),
    "tensor": Job("qwen3", TENSOR, train=OFFLOAD),
    "dispatched": Job("qwen3_moe", EXPERT, train=SELECTIVE | OFFLOAD),
    "looped experts": Job("odd_experts", train=SELECTIVE),
    "flex": Job("gpt_oss", train=SELECTIVE | OFFLOAD),
    "efficient": Job("mistral", card="t4", precision="fp32", train=SELECTIVE | OFFLOAD),
    "attention dropout": Job("gpt2", train=SELECTIVE),
    "fp8": Job("llama", precision="fp8", train=SELECTIVE | OFFLOAD),
    "offloaded weights": Job("llama", train=OFFLOAD, sharding={"cpu_offload": True}),
    "compiled": Job("llama", adapter=LORA, train=SELECTIVE | OFFLOAD | COMPILE),
    "compiled experts": Job("qwen3_moe", EXPERT, train=SELECTIVE | OFFLOAD | COMPILE),
    "compiled flex": Job("gemma2", train=SELECTIVE | COMPILE),
}
JOBS = QUICK | SLOW


class Plain(Job):
    """Its twin recomputes and offloads nothing."""

    def plan(self, folder, device=None, **sections):
        job = self.but(train={}) if device == "cpu" else self
        return Job.plan(job, folder, device, **sections)


@pytest.mark.parametrize("name", cases(QUICK, SLOW))
def test_matches_a_plain_twin(name, tmp_path):
    job = Plain(**vars(JOBS[name]))
    with on_its_card(job, tmp_path) as plan, tracing_all(plan):
        assert_matches_twin(job, plan, tmp_path)


@pytest.mark.parametrize("name", cases(QUICK, ["plain", "tensor", "compiled"]))
def test_the_host_never_waits_for_a_copy_and_pins_what_was_planned(name, tmp_path):
    with (
        on_its_card(JOBS[name], tmp_path),
        patch.object(activation_offload, "new_page", wraps=activation_offload.new_page) as new_page,
    ):
        plan = run_plan(JOBS[name], tmp_path)
        steps = waits_by_step(plan, tmp_path)
    assert [len(waits) for waits, _ in steps] == [1, 1], steps
    pinned = plan.cluster.devices_per_node * new_page.call_count * activation_offload.OFFLOAD_PAGE_BYTES
    assert pinned == plan.memory.host.activation_bytes > 0


@pytest.mark.slow
def test_compiled_blocks_pass_the_device_check(tmp_path):
    with on_its_card(JOBS["compiled"], tmp_path) as plan:
        result, said = checked(plan, tmp_path)
    assert result.layout == plan.layout, said
