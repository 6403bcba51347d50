"""Real processes: signals, kills and two nodes. All nodes are on the loopback interface."""

import os
import random
import signal
import socket
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from shardplan import compile_file
from tests.jobs import shardplan
from tests.ranks import ROOT, run, torchrun
from tests.runs import assert_same_run, column, write_project

SPEC = """\
model: {{source: model, init: random}}
cluster: {{nodes: {nodes}, devices_per_node: {devices}, device: cpu}}
parallel: {parallel}
precision: fp32
data: {{path: train.jsonl}}
train: {{batch_size: 5, steps: {steps}, optimizer: {{lr: 0.003, eps: 1e-4}}, checkpoint_every: {every}}}
output: {output}
"""


def plan(folder, name, steps, nodes=1, devices=1, parallel=None, every=1000, output=None):
    parallel = parallel or {"shard": nodes * devices}
    settings = {"nodes": nodes, "devices": devices, "parallel": parallel, "steps": steps, "every": every}
    (folder / "job.yaml").write_text(SPEC.format(output=output or name, **settings))
    compile_file(folder / "job.yaml", folder / f"{name}.json").unwrap()
    return folder / f"{name}.json"


@contextmanager
def started(*arguments, log):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    with log.open("w") as file:
        process = psutil.Popen([sys.executable, "-m", *map(str, arguments)], env=environment, stderr=file)
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for each in (*process.children(), process):
                each.kill()
        process.wait()


def wait_until(condition, process, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.001)


def steps_in(output):
    file = output / "metrics.jsonl"
    return file.read_bytes().count(b"\n") if file.exists() else 0


def finish(file):
    result = shardplan("run", file)
    assert result.returncode == 0, result.stderr
    return result


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@contextmanager
def two_nodes(file):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = ["torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    job = ["-m", "shardplan", "run", file]
    with (
        started(*torchrun, "--node-rank=0", *job, log=file.with_name("node0.log")) as first,
        started(*torchrun, "--node-rank=1", *job, log=file.with_name("node1.log")) as second,
    ):
        yield first, second


def test_sigterm_saves_a_two_rank_run_and_one_process_resumes_it(tmp_path):
    folder = write_project(tmp_path / "$$ ${local_rank}")
    with started("shardplan", "run", plan(folder, "out", 10_000, devices=2), log=tmp_path / "log") as launcher:
        wait_until(lambda: steps_in(folder / "out") >= 2, launcher)
        launcher.terminate()
        assert launcher.wait(60) == 128 + signal.SIGTERM
    done, log = steps_in(folder / "out"), (tmp_path / "log").read_text()
    assert f"saved after step {done}" in log and "Traceback" not in log
    assert f"resuming after step {done}" in finish(plan(folder, "out", done + 2)).stderr
    assert column(folder / "out", "step") == list(range(1, done + 3))


@pytest.mark.slow
def test_two_nodes_match_one_process(tmp_path):
    with two_nodes(plan(write_project(tmp_path), "out", 4, nodes=2)) as nodes:
        assert [node.wait(180) for node in nodes] == [0, 0]
    finish(plan(tmp_path, "alone", 4))
    assert_same_run(tmp_path / "out", tmp_path / "alone", exactly=False)


@pytest.mark.slow
@pytest.mark.parametrize("killed", [0, 1])
def test_killing_one_rank_ends_both_nodes(tmp_path, killed):
    with two_nodes(plan(write_project(tmp_path), "out", 10_000, nodes=2)) as nodes:
        wait_until(lambda: steps_in(tmp_path / "out") >= 2, nodes[0])
        nodes[killed].children()[0].kill()
        assert [node.wait(60) for node in nodes] == [1, 1]
    log = (tmp_path / f"node{1 - killed}.log").read_text()
    assert f"rank {killed} ended, so the job stops" in log and "Connection" not in log.partition("ended, so")[0]


@pytest.mark.slow
def test_a_preflight_that_fails_on_one_node_ends_both(tmp_path):
    file = plan(write_project(tmp_path), "out", 4, nodes=2)
    (tmp_path / "train.jsonl").unlink()
    with two_nodes(file) as nodes:
        assert [node.wait(90) for node in nodes] == [1, 1]
    assert "train.jsonl does not exist" in (tmp_path / "node0.log").read_text()


@pytest.mark.slow
def test_an_error_is_printed_once_and_alone(tmp_path):
    folder = write_project(tmp_path, rows=[{"input_ids": [1, 2]}] * 100 + [{"input_ids": [1, 999]}])
    result = shardplan("run", plan(folder, "out", 4, devices=2))
    assert result.returncode == 1 and result.stderr.count("error[") == 1 and "Traceback" not in result.stderr
    assert "train.jsonl, line 101: token 999" in result.stderr


FAULTY_RANK = """
import os
from shardplan.cli import main
from shardplan.training import step_loop
if os.environ["RANK"] == "1":
    step_loop.accumulate_gradients = lambda *arguments: 1 / 0
main()
"""


@pytest.mark.slow
def test_a_crash_on_one_rank_comes_first_in_the_log(tmp_path):
    (tmp_path / "faulty.py").write_text(FAULTY_RANK)
    result = torchrun(2, tmp_path / "faulty.py", "run", plan(write_project(tmp_path), "out", 4, devices=2), timeout=120)
    first_traceback = result.stderr.split("Traceback")[1]
    assert result.returncode == 1 and "rank 1 failed" in result.stderr and "ZeroDivisionError" in first_traceback
    assert "Connection" not in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_rank_ends_the_job_and_the_run_resumes(tmp_path, frozen):
    plan(write_project(tmp_path), "out", 10_000, devices=2, every=2)
    job = ["shardplan", "run", tmp_path / "job.yaml", "--set", "train.timeout_seconds=15"]
    with started(*job, log=tmp_path / "log") as launcher:
        wait_until(lambda: any(tmp_path.glob("out/checkpoints/step-*")), launcher)
        next(each for each in launcher.children() if each.environ()["RANK"] == str(frozen)).suspend()
        assert launcher.wait(30) == 1
    log = (tmp_path / "log").read_text()
    assert f"rank {frozen} has not answered for 15 s" in log and "Traceback" not in log
    assert "resuming" in finish(plan(tmp_path, "out", steps_in(tmp_path / "out") + 1)).stderr


STUCK_RANK = """
import os, time
from shardplan.cli import main
from shardplan.training import step_loop
def stuck_here(*arguments):
    time.sleep(1000)
if os.environ.get("RANK") != "0":
    step_loop.accumulate_gradients = stuck_here
main()
"""


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_rank_that_is_stuck_ends_the_job_and_says_where(tmp_path, ranks):
    plan(write_project(tmp_path), "out", 4, devices=ranks)
    (tmp_path / "stuck.py").write_text(STUCK_RANK)
    job = [tmp_path / "stuck.py", "run", tmp_path / "job.yaml", f"--set=train.timeout_seconds={ranks**3}"]
    result = torchrun(2, *job, timeout=120) if ranks == 2 else run([sys.executable, *job], timeout=120)
    assert result.returncode == 1 and "error[hung]" in result.stderr and "> stuck_here" in result.stderr


@pytest.mark.slow
def test_ranks_end_with_their_launcher(tmp_path):
    file = plan(write_project(tmp_path), "out", 10_000, devices=2)
    with started("shardplan", "run", file, log=tmp_path / "log") as launcher:
        wait_until(lambda: steps_in(tmp_path / "out") >= 1, launcher)
        ranks = launcher.children()
        launcher.kill()
    psutil.wait_procs(ranks, timeout=5)
    left = [rank for rank in ranks if not has_ended(rank)]
    for rank in left:
        rank.kill()
    assert len(ranks) == 2 and not left


def kill_at_random(file, output, chance, in_a_save):
    """After the run has got at least one checkpoint further. Returns whether a save was cut short."""
    before = steps_in(output)
    with started("shardplan", "run", file, log=file.with_name("log")) as launcher:
        wait_until(lambda: steps_in(output) > before + 1, launcher)
        processes = [*launcher.children(), launcher]
        if in_a_save:
            wait_until(lambda: any(output.glob("checkpoints/.step-*")), launcher)
        time.sleep(chance.uniform(0, 0.03 if in_a_save else 0.2))
        for process in processes:
            process.kill()
    psutil.wait_procs(processes, timeout=1)
    return any(output.glob("checkpoints/.step-*"))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_run_that_is_killed_again_and_again_ends_with_the_same_bits(tmp_path, seed):
    chance, folder = random.Random(seed), write_project(tmp_path, "gpt2")  # which has dropout
    file = plan(folder, "out", 10_000, devices=2, every=2)
    cut_short = [kill_at_random(file, folder / "out", chance, in_a_save=kill % 2) for kill in range(5)]
    steps = steps_in(folder / "out") + 2
    for name in ("out", "whole"):
        finish(plan(folder, name, steps, devices=2))
    assert_same_run(folder / "out", folder / "whole")
    print(f"{sum(cut_short)} of 5 kills cut a save short")


@pytest.mark.slow
def test_a_run_killed_on_four_ranks_with_experts_resumes_on_two_without(tmp_path):
    folder = write_project(tmp_path, "qwen3_moe")
    file = plan(folder, "out", 10_000, devices=4, parallel={"shard": 4, "expert": 2}, every=1)
    kill_at_random(file, folder / "out", random.Random(0), in_a_save=True)
    steps = steps_in(folder / "out") + 2
    assert "resuming" in finish(plan(folder, "out", steps, devices=2)).stderr
    finish(plan(folder, "whole", steps))
    assert_same_run(folder / "out", folder / "whole", exactly=False)


@pytest.mark.slow
@pytest.mark.parametrize("example", ["own_model.py", "own_t5.py"])
def test_the_examples_of_an_own_loop_learn(tmp_path, example):
    result = torchrun(2, ROOT / "examples" / example, "--output", tmp_path, timeout=280)
    assert result.returncode == 0, result.stderr
    losses = [float(line.split()[3]) for line in result.stdout.splitlines()]
    assert losses[-1] < 0.6 * losses[0] and (tmp_path / "model" / "model.safetensors").exists()
