"""One rank on a GPU that has bf16, over NCCL. A compiled case takes 10 to 30 s, so each covers several features."""

from importlib.util import find_spec
from typing import NamedTuple

import pytest
import torch

from benchmarks.machine import cluster_of
from shardplan.runtime.compat.torch import eager_random_numbers
from shardplan.runtime.parallel.ranks import join_ranks
from shardplan.schemas.gpus import GpuFeatures
from shardplan.training.device_checks import check_devices
from shardplan.training.device_checks.card import capability_of
from shardplan.training.kernels.flash_versions import flash_attention, is_installed
from shardplan.verification.objectives import objective_case
from shardplan.verification.sharded_run import run_sharded
from tests.gpu.devices import NEEDS_GPU, ON_EACH_DEVICE
from tests.jobs import LORA, assert_matches_one_process, id_rows, plan_for, save_model, shardplan, verified, write_rows

CARD = GpuFeatures.of(capability_of(torch.device("cuda", 0))) if torch.cuda.is_available() else None
FLASH_VERSION = CARD and CARD.flash_version


class Job(NamedTuple):
    model: str
    sections: dict = {}  # noqa: RUF012
    changes: dict = {}  # noqa: RUF012
    attention: str = "varlen"
    expert_matmul: str = "grouped"


QLORA = LORA | {"scheme": "qlora"}
CHECKPOINTED = {"train": {"activation_checkpointing": True}}
# Rounding would otherwise change which experts are chosen.
EVERY_EXPERT = {"num_experts_per_tok": 8}
JOBS = {
    "full": Job("tied_llama"),
    "window": Job("mistral", CHECKPOINTED),
    "lora": Job("llama", {"adapter": LORA}),
    "qlora": Job("llama", {"adapter": QLORA}),
    "offload": Job("llama", {"sharding": {"cpu_offload": True}}),
    "experts": Job("qwen3_moe", {}, EVERY_EXPERT),
    "expert_lora": Job("granitemoe", {"adapter": LORA}, EVERY_EXPERT),
    "looped_experts": Job("qwen3_moe", {}, EVERY_EXPERT | {"moe_intermediate_size": 20}, expert_matmul="looped"),
    "sinks": Job("gpt_oss", {}, EVERY_EXPERT, attention="flex"),
    "soft_cap": Job("gemma2", attention="flex"),
    "wide_heads": Job("tied_llama", {}, {"head_dim": 512}, attention="flex"),
}
# `verify` shrinks a model, which takes away the sizes that these are about.
_ONLY_IN_BF16 = ("looped_experts", "wide_heads")
COMPILED_JOBS = {
    "full": Job("qwen3"),
    "checkpointed_dropout": Job("llama", CHECKPOINTED | {"adapter": LORA | {"dropout": 0.1}}),
    "qlora": JOBS["qlora"],
    "experts": JOBS["experts"],
    "sinks": JOBS["sinks"],
}


def needs(package):
    return pytest.mark.skipif(not find_spec(package), reason=f"needs {package}")


def cases(names):
    return [pytest.param(name, marks=needs("bitsandbytes")) if name == "qlora" else name for name in names]


def plan_of(job, device, folder, precision, compile="auto"):
    train = job.sections.get("train", {}) | {"compile": compile}
    return plan_for(folder, cluster=cluster_of(device, 1), precision=precision, **job.sections | {"train": train})


def after_the_preflight(plan, folder):
    """A sound card takes no fallback, except for a FlashAttention that is not installed."""
    checked = check_devices(plan, folder, join_ranks(plan), run_tokens=0)
    assert checked.forward.fields_except("flash_version") == plan.forward.fields_except("flash_version")
    assert checked.layout.compiled == plan.layout.compiled or plan.layout.compile_from_tokens
    return checked


def assert_gradients_agree(plan, reference, folder, tolerance=0.05):
    first_step = objective_case(reference).steps[:1]
    torch.manual_seed(0)
    expected = run_sharded(reference, folder, first_step).gradients[0]
    torch.manual_seed(0)
    with flash_attention(plan.forward.flash_version):
        found = run_sharded(plan, folder, first_step).gradients[0]
    total = torch.stack([each.norm() for each in expected.values()]).norm()
    errors = {name: (found[name] - each).norm() / max(each.norm(), total / 100) for name, each in expected.items()}
    assert all(error < tolerance for error in errors.values()), errors


@ON_EACH_DEVICE
@pytest.mark.ranks(1)
@pytest.mark.parametrize("name", cases(name for name in JOBS if name not in _ONLY_IN_BF16))
def test_fp32_matches_one_plain_process(device, name):
    assert_matches_one_process(JOBS[name].model, {}, cluster=cluster_of(device, 1), **JOBS[name].sections)


@ON_EACH_DEVICE
@pytest.mark.ranks(1)
@pytest.mark.parametrize("name", cases(JOBS))
def test_bf16_and_its_kernels_match_fp32(device, name, tmp_path):
    job = JOBS[name]
    torch.compiler.reset()  # past a few variants, a function would no longer be compiled
    save_model(tmp_path / "model", job.model, **job.changes)
    fp32 = after_the_preflight(plan_of(job, device, tmp_path, "fp32", compile=False), tmp_path)
    bf16 = after_the_preflight(plan_of(job, device, tmp_path, "bf16"), tmp_path)
    assert bf16.forward.expert_matmul == job.expert_matmul
    if device == "gpu":
        assert (bf16.forward.attention, bf16.forward.loss.fused) == (job.attention, True)
        assert fp32.forward.attention == ("flex" if fp32.device_checks.attention_terms else "efficient")
    # NF4 is taken from weights in the job's precision, so a few values fall on another level.
    assert_gradients_agree(bf16, fp32, tmp_path, 0.15 if name == "qlora" else 0.05)


@ON_EACH_DEVICE
@pytest.mark.ranks(1)
@pytest.mark.parametrize("name", cases(COMPILED_JOBS))
def test_compiled_blocks_match_plain_ones(device, name, tmp_path):
    job = COMPILED_JOBS[name]
    torch.compiler.reset()
    save_model(tmp_path / "model", job.model, **job.changes)
    plain = after_the_preflight(plan_of(job, device, tmp_path, "bf16", compile=False), tmp_path)
    compiled = after_the_preflight(plan_of(job, device, tmp_path, "bf16", compile=True), tmp_path)
    assert compiled.layout.compiled
    with eager_random_numbers():
        assert_gradients_agree(compiled, plain, tmp_path)


@NEEDS_GPU
@pytest.mark.skipif(not (FLASH_VERSION and is_installed(FLASH_VERSION)), reason="needs FlashAttention 3 or 4")
@pytest.mark.ranks(1)
def test_the_newer_flash_attention_passes_the_preflight(tmp_path):
    """The other tests then run on it too."""
    save_model(tmp_path / "model", "llama")
    plan = after_the_preflight(plan_of(Job("llama"), "gpu", tmp_path, "bf16"), tmp_path)
    assert plan.forward.flash_version == FLASH_VERSION


@NEEDS_GPU
@needs("torchao")
@pytest.mark.skipif(not (CARD and CARD.fp8), reason="needs a GPU with fp8")
@pytest.mark.ranks(1)
def test_fp8_passes_the_preflight_and_matches_its_emulation(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512}
    torch.compiler.reset()
    save_model(tmp_path / "model", "llama", **sizes)
    assert after_the_preflight(plan_of(Job("llama"), "gpu", tmp_path, "fp8", compile=True), tmp_path).fp8_layers
    found = verified("llama", {}, changes=sizes, cluster=cluster_of("gpu", 1), precision="fp8", train={"compile": True})
    assert found and all(each.ok for each in found), found


@ON_EACH_DEVICE
def test_a_run_resumes_and_exports(device, tmp_path):
    save_model(tmp_path / "model", "llama")
    sections = {"data": {"path": str(write_rows(tmp_path / "rows.jsonl", id_rows()))}, "output": "out"}
    for steps in (2, 4):
        train = {"batch_size": 4, "steps": steps}
        plan = plan_for(tmp_path, cluster=cluster_of(device, 1), precision="bf16", train=train, **sections)
        (tmp_path / "plan.json").write_text(plan.model_dump_json())
        result = shardplan("run", tmp_path / "plan.json")
        assert result.returncode == 0, result.stderr
        assert "failed its test" not in result.stderr
    assert "resuming after step 2" in result.stderr
    assert len((tmp_path / "out/metrics.jsonl").read_text().splitlines()) == 4
    assert (tmp_path / "out/model/model.safetensors").exists()
