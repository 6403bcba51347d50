"""The estimate against the tensors of real steps, and against the deep run."""

import pytest
import torch
import torch.distributed as dist

from benchmarks.memory_cases import CONTEXT, EXPERT, PIPELINE, SHARD, TENSOR, case
from shardplan import apply_plan, compile_spec
from shardplan.models.tracing.fake_tensors import dry_run
from shardplan.models.tracing.live_bytes import LiveBytes
from shardplan.verification.peak_memory import peak_of_two_steps


def test_live_bytes_follow_storages_and_their_resizing():
    with LiveBytes() as counted:
        first = torch.zeros(1000)
        view, second = first[:10], first + 1
        del first, second
        assert (counted.live, counted.peak) == (4000, 8000)
        view.untyped_storage().resize_(0)
        assert counted.live == 0


def test_a_dry_run_routes_evenly_and_takes_no_memory():
    with dry_run():
        chosen = torch.empty(2**20, 2**20)[:12, :8].topk(2).indices
        assert torch.zeros(8, dtype=torch.long).scatter_add_(0, chosen.flatten(), torch.ones(24).long()).shape == (8,)
    assert chosen.flatten().bincount().tolist() == [3] * 8


_QUICK = dict(
    [
        case("qwen2", SHARD, 256, 4, "in tokens", num_hidden_layers=2),
        case("qwen2", PIPELINE, 256, 4, "fp32", "accumulated", num_hidden_layers=2),
        case("granitemoe", EXPERT, 128, 4, "deferred", num_hidden_layers=2),
    ]
)
_CASES = _QUICK | dict(
    [
        case("qwen2", SHARD, 256, 4, "accumulated", num_hidden_layers=7),
        case("qwen2", TENSOR, 256, 2, "lora", "checkpointed", num_hidden_layers=7),
        case("qwen2", CONTEXT, 512, 2, "fp32", num_hidden_layers=2),
        case("wordy tied gemma", {"replicate": 2}, 64, 2, "fp32"),
    ]
)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in _QUICK else pytest.mark.slow) for name in _CASES]
)
def test_the_estimate_is_close_to_a_real_run(name, tmp_path):
    (folder := tmp_path / str(dist.get_rank())).mkdir()
    plan = compile_spec(_CASES[name].write(folder), folder).unwrap()
    sharded = apply_plan(plan, folder)
    peak = torch.tensor(peak_of_two_steps(sharded))
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    assert plan.memory.traced
    assert plan.memory.peak_bytes == pytest.approx(peak.item(), rel=0.05)
    state = [tensor for shard in sharded.optimizer.shards.values() for tensor in shard.state.values()]
    if plan.layout.pipeline is None or dist.get_rank() == plan.memory.pipeline_rank:
        assert plan.memory.optimizer_bytes == sum(tensor.nbytes for tensor in state)
