"""One rank on a GPU, over NCCL. With `-m slow` the same cases run on the CPU, which keeps them working without one."""

import gc

import pytest
import torch

from benchmarks.memory_cases import case
from benchmarks.training import cluster_of
from shardplan import apply_plan, compile_spec
from shardplan.training.objectives import objective_for
from shardplan.training.step import accumulate_gradients
from shardplan.verification.objectives import objective_case
from shardplan.verification.peak_memory import largest_batch, peak_of_two_steps
from shardplan.verification.sharded_run import run_sharded
from tests.jobs import LORA, assert_matches_one_process, id_rows, plan_for, save_model, shardplan, write_rows

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
pytestmark = pytest.mark.parametrize(
    "device", [pytest.param("gpu", marks=NEEDS_GPU), pytest.param("cpu", marks=pytest.mark.slow)]
)
JOBS = {
    "full": ("tied_llama", {}),
    "window": ("mistral", {"train": {"activation_checkpointing": True}}),
    "lora": ("llama", {"adapter": LORA}),
    "qlora": ("llama", {"adapter": LORA | {"scheme": "qlora"}}),
    "experts": ("qwen3_moe", {}),
    "expert lora": ("granitemoe", {"adapter": LORA}),
    "offload": ("llama", {"sharding": {"cpu_offload": True}}),
    "compiled": ("qwen3", {"train": {"compile": True}}),
}


@pytest.mark.ranks(1)
@pytest.mark.parametrize("job", JOBS)
def test_fp32_matches_one_plain_process(device, job):
    model, sections = JOBS[job]
    assert_matches_one_process(model, {}, cluster=cluster_of(device, 1), **sections)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("job", JOBS)
def test_bf16_and_its_kernels_match_fp32(device, job, tmp_path):
    model, sections = JOBS[job]
    # Every expert is chosen, since rounding would otherwise change the choice.
    save_model(tmp_path / "model", model, **({"num_experts_per_tok": 8} if "expert" in job else {}))
    fp32, bf16 = (
        plan_for(tmp_path, cluster=cluster_of(device, 1), precision=each, **sections) for each in ("fp32", "bf16")
    )
    assert bf16.forward.attention == ("strips" if device == "cpu" else "varlen")
    first_step = objective_case(fp32).steps[:1]
    expected, found = (run_sharded(plan, tmp_path, first_step).gradients[0] for plan in (fp32, bf16))
    total = torch.stack([each.norm() for each in expected.values()]).norm()
    errors = {name: (found[name] - each).norm() / max(each.norm(), total / 100) for name, each in expected.items()}
    # NF4 is taken from weights in the job's precision, so a few values fall on another level.
    assert max(errors.values()) < (0.15 if job == "qlora" else 0.05), errors


_MEMORY = dict(
    case("wide qwen2", {}, 2048, 4, *options, num_hidden_layers=16)
    for options in ((), ("lora",), ("checkpointed",), ("qlora",))
)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("name", _MEMORY)
def test_the_predicted_peak_is_what_is_allocated(device, name, tmp_path):
    spec = _MEMORY[name].write(tmp_path)
    spec = spec.model_copy(update={"cluster": spec.cluster.model_validate(cluster_of(device, 1))})
    if device == "cpu":
        spec = spec.model_copy(update={"data": spec.data.model_copy(update={"max_length": 128})})
    plan = compile_spec(spec, tmp_path).unwrap()
    if device == "cpu":
        peak = peak_of_two_steps(apply_plan(plan, tmp_path))
    else:
        gc.collect()
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        sharded = apply_plan(plan, tmp_path)
        for _ in range(2):
            accumulate_gradients(sharded, objective_for(sharded), largest_batch(plan))
            sharded.step()
        peak = torch.cuda.max_memory_allocated() - before
    assert plan.memory.peak_bytes == pytest.approx(peak, rel=0.1)


def test_a_run_resumes_and_exports(device, tmp_path):
    save_model(tmp_path / "model", "llama")
    sections = {"data": {"path": str(write_rows(tmp_path / "rows.jsonl", id_rows()))}, "output": "out"}
    for steps in (2, 4):
        train = {"batch_size": 4, "steps": steps}
        plan = plan_for(tmp_path, cluster=cluster_of(device, 1), precision="bf16", train=train, **sections)
        (tmp_path / "plan.json").write_text(plan.model_dump_json())
        result = shardplan("run", tmp_path / "plan.json")
        assert result.returncode == 0, result.stderr
    assert "resuming after step 2" in result.stderr
    assert len((tmp_path / "out/metrics.jsonl").read_text().splitlines()) == 4
    assert (tmp_path / "out/model/model.safetensors").exists()
