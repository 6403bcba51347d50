import pytest

from shardplan.compiler.compile import compile_plan
from tests.compiler.graphs import decoder, job

WIDE = {"hidden": 64, "width": 128, "head_dim": 16}
LORA = {"scheme": "lora"}


def planned(device, parallel=None, **sections):
    spec = job(parallel or {"shard": 2}, cluster={"device": device, "devices_per_node": 2}, **sections)
    return compile_plan(spec, decoder(**WIDE)).unwrap()


@pytest.mark.parametrize(
    "sections",
    [
        {"train": {"activation_checkpointing": True}},
        {"adapter": LORA | {"dropout": 0.1}},
        {"adapter": {"scheme": "qlora"}},
        {"adapter": {"scheme": "ia3"}},
        {"parallel": {"tensor": 2}},
    ],
)
def test_a_gpu_compiles_what_a_cpu_does_not(sections):
    assert planned("h100", **sections).layout.compiled
    assert not planned("cpu", **sections).layout.compiled


@pytest.mark.parametrize(
    ("device", "sections", "reason"),
    [("t4", {"precision": "fp32"}, "Triton"), ("h100", {"adapter": LORA | {"dora": True}}, "DoRA")],
)
def test_the_plan_says_why_it_does_not_compile(device, sections, reason):
    plan = planned(device, **sections)
    (decision,) = (each for each in plan.decisions if each.subject == "compile")
    assert not plan.layout.compiled
    assert decision.choice == "off" and reason in decision.reason
