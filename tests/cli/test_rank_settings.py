"""The allocator and the threads of a rank of `shardplan run`."""

import os
import subprocess
import sys
from unittest import mock

import pytest

from shardplan.files import cores
from shardplan.launch.settings import use_expandable_segments
from tests.ranks import ROOT

# As torchrun does it.
LAUNCHER = """
import os, subprocess, sys
os.environ.setdefault("OMP_NUM_THREADS", "1")
subprocess.run([sys.executable, "-c", sys.argv[1]], env=os.environ | {"TORCHELASTIC_RUN_ID": "test"}, check=True)
"""
RANK = """
import sys, types
sys.modules["torch"] = types.SimpleNamespace(set_num_threads=print)
from shardplan.files import cores
from shardplan.launch.settings import share_cores
cores.usable_cores = lambda: 50
share_cores(8)
"""


@pytest.mark.parametrize(
    ("given", "threads"),
    [({}, "6"), ({"OMP_NUM_THREADS": "1"}, ""), ({"MKL_NUM_THREADS": "3"}, "")],
)
def test_a_rank_takes_its_share_of_the_cores_unless_the_user_chose(given, threads):
    environment = {"PYTHONPATH": str(ROOT)} | given
    assert (
        subprocess.check_output([sys.executable, "-c", LAUNCHER, RANK], env=environment, text=True).strip() == threads
    )


@pytest.mark.parametrize(
    ("files", "usable"),
    [
        ({"job/cpu.max": "max 100000", "cpu.max": "1150000 100000"}, 12),
        ({"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 96),
    ],
)
def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch, files, usable):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(96), raising=False)
    monkeypatch.setattr(cores, "CGROUPS", tmp_path)
    monkeypatch.setattr(cores, "own_cgroups", lambda: [tmp_path / "job", tmp_path])
    assert cores.usable_cores() == usable


@pytest.mark.parametrize("name", [None, "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF"])
def test_segments_are_expandable_unless_the_user_set_the_allocator(name):
    given = {name: "max_split_size_mb:512"} if name else {}
    with mock.patch.dict(os.environ, given, clear=True):
        use_expandable_segments()
        assert dict(os.environ) == (given or {"PYTORCH_ALLOC_CONF": "expandable_segments:True"})
