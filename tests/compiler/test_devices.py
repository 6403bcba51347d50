import pytest

from shardplan.compiler.compile import compile_plan
from shardplan.compiler.devices import GPUS
from shardplan.compiler.memory.estimate import room_for_tensors
from shardplan.schemas.graph.probe import Probe
from shardplan.schemas.spec import Cluster
from tests.compiler.graphs import decoder, job
from tests.compiler.model_strategies import inspected

WIDE = {"hidden": 64, "width": 128, "head_dim": 16}


def compiled(cluster, lock=None, parallel=None, **sections):
    cluster = {"device": cluster} if isinstance(cluster, str) else cluster
    return compile_plan(job(parallel or {}, cluster=cluster, **sections), lock or decoder(**WIDE))


@pytest.mark.parametrize(
    ("cluster", "maker", "flash"),
    [
        ("h100", "nvidia", "FA3"),
        ("h100-94gb", "nvidia", "FA3"),
        ("gh200", "nvidia", "FA3"),
        ("gb200", "nvidia", "FA4"),
        ("b300", "nvidia", "FA4"),
        ("a10g", "nvidia", None),
        ("rtx5090", "nvidia", None),
        ("mi355x", "amd", None),
        ({"device": "NVIDIA H100 80GB HBM3", "memory_gib": 79}, "nvidia", "FA3"),
        ({"device": "h800", "memory_gib": 79, "compute_capability": 9.0}, "nvidia", "FA3"),
        ({"device": "new", "memory_gib": 79, "compute_capability": 10}, "nvidia", "FA4"),
        ({"device": "new", "memory_gib": 64, "compute_capability": "gfx90a"}, "amd", None),
    ],
)
def test_kernels_follow_the_compute_capability_and_the_maker(cluster, maker, flash):
    plan = compiled(cluster).unwrap()
    assert (plan.cluster.maker, plan.forward.attention, plan.forward.flash_version) == (maker, "varlen", flash)
    assert "capability-assumed" not in [each.code for each in plan.diagnostics]


def test_an_unknown_capability_is_said_to_be_assumed():
    plan = compiled({"device": "mi250x", "memory_gib": 63}).unwrap()
    assert (plan.cluster.maker, plan.forward.attention) == ("amd", "varlen")
    assert "capability-assumed" in [each.code for each in plan.diagnostics]


def test_a_capability_is_read_as_people_write_it():
    written = {
        8.6: "8.6",
        9: "9.0",
        10: "10.0",
        75: "7.5",
        120: "12.0",
        "sm_90a": "9.0",
        "SM103": "10.3",
        "GFX90A": "gfx90a",
    }
    assert {each: Cluster(device="new", compute_capability=each).compute_capability for each in written} == written


@pytest.mark.parametrize("capability", [8.65, 75.0, 1, 900, True, "gfx", "ampere"])
def test_what_is_no_capability_is_refused(capability):
    with pytest.raises(ValueError, match="as in gfx942"):
        Cluster(device="new", compute_capability=capability)


@pytest.mark.parametrize(
    ("cluster", "precision", "fix"),
    [
        ("t4", "bf16", "fp32"),
        ({"device": "v100", "memory_gib": 31}, "bf16", "fp32"),
        ({"device": "v100-32", "memory_gib": 31}, "bf16", "fp32"),
        ({"device": "Tesla V100-SXM2-32GB", "memory_gib": 31}, "bf16", "fp32"),
        ({"device": "old", "memory_gib": 11, "compute_capability": 6.1}, "bf16", "fp32"),
        ("t4", "fp8", "fp32"),
        ("a100-80gb", "fp8", "bf16"),
        ({"device": "new", "memory_gib": 48}, "fp8", "bf16"),
    ],
)
def test_a_precision_that_the_card_lacks_is_refused_with_one_that_works(cluster, precision, fix):
    (error,) = compiled(cluster, precision=precision).failure()
    assert (error.code, error.path) == ("precision-unsupported", "precision")
    assert error.hint.startswith(f"set precision: {fix}")
    assert compiled(cluster, precision=fix).unwrap()


def test_every_listed_card_resolves_to_its_own_capability():
    for name, card in GPUS.items():
        assert compiled(name, precision="fp32").unwrap().cluster.compute_capability == card.compute_capability


def fallbacks(plan):
    return {each.kernel: each.instead for each in plan.device_checks.fallbacks}


def test_each_fast_kernel_has_a_fallback():
    plan = compiled("h100", decoder(**WIDE, experts=4), train={"compile": True}).unwrap()
    assert fallbacks(plan) == {
        "FA3": "FA2",
        "varlen": "efficient",
        "fused_loss": "unfused_loss",
        "grouped_experts": "looped_experts",
        "compiled_blocks": "plain_blocks",
    }
    sinks = decoder(**WIDE, probe=Probe(eager_attention=True, attention_terms=("sinks",)))
    assert fallbacks(compiled("h100", sinks, train={"compile": False}).unwrap()) == {"flex": "eager"}
    assert not fallbacks(compiled("cpu", train={"compile": True}).unwrap())


def test_a_fallback_that_stores_scores_says_what_they_take():
    lock = inspected("gpt_oss").changed(max_positions=None).lock
    short, long = (compiled("h100", lock, data={"path": "rows", "max_length": each}).unwrap() for each in (2048, 8192))
    scores = [plan.device_checks.fallbacks[0].extra_bytes / plan.micro_batch_tokens for plan in (short, long)]
    assert scores[1] > 3 * scores[0] > 0
    assert long.memory.peak_bytes / long.micro_batch_tokens < 1.1 * short.memory.peak_bytes / short.micro_batch_tokens


@pytest.mark.parametrize(
    ("device", "precision", "width", "matmul"),
    [
        ("h100", "bf16", 24, "grouped"),
        ("h100", "bf16", 20, "looped"),
        ("cpu", "fp32", 20, "grouped"),
        ("cpu", "fp32", 18, "looped"),
        ("t4", "fp32", 24, "looped"),
    ],
)
def test_experts_are_grouped_only_where_the_operator_takes_them(device, precision, width, matmul):
    lock = decoder(hidden=64, width=width, experts=4)
    assert compiled(device, lock, precision=precision).unwrap().forward.expert_matmul == matmul


def test_automatic_choices_leave_a_gpu_some_room_unless_the_job_needs_it():
    lock = decoder(layers=40, hidden=1024, width=4096, head_dim=64)

    def share_used(gib, **train):
        plan = compiled({"device": "h100", "memory_gib": gib}, lock, train=train).unwrap()
        return plan.memory.peak_bytes / room_for_tensors(plan.cluster), plan

    assert 0.85 < max(share_used(gib)[0] for gib in range(12, 24)) <= 0.95
    fixed = {"activation_checkpointing": True, "micro_batch_tokens": 2048}
    needed_gib = share_used(24, **fixed)[1].memory.needed_bytes / 2**30
    assert share_used(needed_gib * 1.001, **fixed)[0] > 0.99


def test_fp8_is_for_the_blocks_large_matrices_whatever_the_layout():
    lock = inspected("llama").lock
    one, two = (compiled({"device": "l4", "devices_per_node": n}, lock, {"shard": n}, precision="fp8") for n in (1, 2))
    layers = one.unwrap().fp8_layers
    assert layers == two.unwrap().fp8_layers
    assert len(layers) == 2 * 7
    assert one.unwrap().job_id == two.unwrap().job_id != compiled("l4", lock).unwrap().job_id

    (error,) = compiled({"device": "l4", "devices_per_node": 2}, lock, {"tensor": 2}, precision="fp8").failure()
    assert (error.code, error.path) == ("tensor-splits-width", "parallel.tensor")
    (error,) = compiled("l4", inspected("gpt2").lock, precision="fp8").failure()
    assert error.code == "precision-unsupported"


def test_fp8_that_is_not_compiled_gets_a_warning():
    def warns(**sections):
        plan = compiled("h100", inspected("llama").lock, precision="fp8", **sections).unwrap()
        return "fp8-not-compiled" in [each.code for each in plan.diagnostics]

    assert not warns()
    assert warns(train={"compile": False})
    assert warns(adapter={"scheme": "lora", "dora": True})
