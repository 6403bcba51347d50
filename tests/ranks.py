"""Runs the tests marked `ranks(n)`: all that ask for the same n share one torchrun launch.

Such a test runs on every rank. It may take parameters and `tmp_path`, which the ranks share, but no other fixture.
"""

import gc
import importlib
import inspect
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

ROOT = Path(__file__).parent.parent
_failures = {}


def collect_garbage_seldom():
    """As the commands do. torch and transformers make millions of lasting objects."""
    gc.set_threshold(200_000)


def torchrun(count, *arguments, timeout, cwd=ROOT):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={count}"]
    return run([*command, *arguments], timeout=timeout, cwd=cwd)


def run(command, timeout, cwd=ROOT, **variables):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": path} | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, command)), cwd=cwd, env=environment, **pipes) as process:
        try:
            output, errors = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            process.terminate()  # unlike a kill, this lets torchrun end its ranks
            output, errors = process.communicate(timeout=60)
            errors += f"\ntimed out after {timeout} s"
    return subprocess.CompletedProcess(command, process.returncode, output, errors)


def count_of(item):
    marker = item.get_closest_marker("ranks")
    return marker.args[0] if marker else None


def _launch(count, items):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        cases = [(item.module.__name__, item.originalname, getattr(item, "callspec", None)) for item in items]
        (folder / "cases").write_bytes(pickle.dumps([(*case, spec.params if spec else {}) for *case, spec in cases]))
        slow = any(item.get_closest_marker("slow") for item in items)
        result = torchrun(count, "-m", "tests.ranks", folder, timeout=2400 if slow else 900)
        for index, item in enumerate(items):
            reports = [folder / f"{index}.{rank}" for rank in range(count)]
            raised = "".join(report.read_text() for report in reports if report.exists())
            unfinished = "" if all(report.exists() for report in reports) else f"unfinished:\n{result.stderr[-4000:]}"
            _failures[item.nodeid] = raised or unfinished


def failure_of(item):
    if item.nodeid not in _failures:
        _launch(count_of(item), [other for other in item.session.items if count_of(other) == count_of(item)])
    return _failures[item.nodeid]


def _inspect_one_at_a_time(folder):
    """The other ranks then find the model's graph in the cache."""
    from filelock import FileLock

    from shardplan.models import locks

    cached = locks.cached

    def in_turn(*arguments, **options):
        with FileLock(folder / "inspecting"):
            return cached(*arguments, **options)

    locks.cached = in_turn


def _run_cases(folder):
    collect_garbage_seldom()
    _inspect_one_at_a_time(folder)
    import torch
    import torch.distributed as dist

    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, timeout=timedelta(seconds=180))
    for index, (module, name, arguments) in enumerate(pickle.loads((folder / "cases").read_bytes())):
        test = getattr(importlib.import_module(module), name)
        if "tmp_path" in inspect.signature(test).parameters:
            arguments["tmp_path"] = folder / f"tmp{index}"
            arguments["tmp_path"].mkdir(exist_ok=True)
        failure = ""
        try:
            test(**arguments)
        except BaseException:  # pytest's own failures are not Exceptions
            failure = f"rank {dist.get_rank()}: {traceback.format_exc()}"
        (folder / f"{index}.{dist.get_rank()}").write_text(failure)
        dist.all_reduce(torch.zeros(1))  # a barrier that needs no GPU
    dist.destroy_process_group()


if __name__ == "__main__":
    _run_cases(Path(sys.argv[1]))
