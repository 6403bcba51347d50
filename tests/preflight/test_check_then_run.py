"""Whenever `check` passes, `run` ends well. Whenever the files are damaged, `check` fails."""

import math

import pytest
import torch.distributed as dist
from safetensors.torch import load_file

from shardplan import check_file, load_plan
from shardplan.checking.tokenizers import ready_to_encode
from shardplan.runtime.parallel.control import on_first_rank
from shardplan.training.loop import train
from tests.commands import command
from tests.preflight.drawn_jobs import draw_job
from tests.runs import column


def seeds(quick, all_of_them):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, all_of_them))]


def assert_ended_well(output):
    tensors = [each for file in output.glob("model/*.safetensors") for each in load_file(file).values()]
    assert tensors and all(each.isfinite().all() for each in tensors)
    assert all(map(math.isfinite, column(output, "loss"))) and max(column(output, "lr")) > 0


@pytest.mark.usefixtures("one_process")
@pytest.mark.parametrize("seed", seeds(8, 400))
def test_in_one_process(tmp_path, seed, record_property):
    job, file = draw_job(seed, tmp_path), tmp_path / "job.json"
    passes = command("check", file)[0] == 0
    record_property("outcome", "damaged" if job.damage else "ran" if passes else "refused")
    assert not (job.damage and passes), job
    if passes:
        code, said = command("run", file)
        assert code == 0 and "saved" in said, (said, job)
        assert_ended_well(tmp_path / "out")
        assert command("check", file)[0] == 0


@pytest.mark.ranks(2)
@pytest.mark.parametrize("seed", seeds(0, 60))
def test_on_two_ranks(tmp_path, seed):
    job, file = on_first_rank(lambda: draw_job(1000 + seed, tmp_path, ranks=2)), tmp_path / "job.json"
    passes = on_first_rank(lambda: check_file(file).ok)
    assert not (job.damage and passes), job
    if passes:
        train(on_first_rank(lambda: ready_to_encode(load_plan(file), tmp_path)), tmp_path)
        dist.barrier()
        assert_ended_well(tmp_path / "out")
