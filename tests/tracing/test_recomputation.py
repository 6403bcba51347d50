"""The estimate of selective checkpointing, offloading and padded steps, against the deep run of a plan for a GPU."""

import pytest

from benchmarks.memory_cases import EXPERT, SHARD, TENSOR, case
from shardplan import Spec, compile_spec
from shardplan.runtime.quiet import quietly
from shardplan.verification.peak_memory import traced_peaks

_DENSE = {"num_hidden_layers": 7}
_CASES = [
    case("qwen2", SHARD, 2048, 2, "lora", "selective", **_DENSE),
    case("qwen2", SHARD, 2048, 2, "offloaded", **_DENSE),
    case("qwen2", TENSOR, 2048, 1, "selective", **_DENSE),
    case("qwen2", SHARD, 2048, 2, "qlora", "selective", "offloaded", **_DENSE),
    case("qwen2", SHARD, 2048, 2, "fp32", "selective", **_DENSE),
    case("bart", {}, 448, 2, "sgd"),
    case("granitemoe", EXPERT, 2048, 2, "selective"),
]


@pytest.mark.parametrize(
    "job",
    [
        pytest.param(job, id=name, marks=pytest.mark.slow if place > 1 else ())
        for place, (name, job) in enumerate(_CASES)
    ],
)
def test_the_estimate_is_close_to_the_deep_run(job, tmp_path):
    spec = job.write(tmp_path).model_dump(exclude_unset=True)
    spec["cluster"]["device"] = "h100"
    plan = compile_spec(Spec.model_validate(spec), tmp_path).unwrap()
    with quietly():
        assert plan.memory.peak_bytes == pytest.approx(traced_peaks(plan, tmp_path)[0], rel=0.05)
