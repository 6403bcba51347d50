"""A CPU run keeps freed memory only up to its limit. Each case has a process of its own, whose malloc it changes."""

import platform
import sys

import pytest

from tests.ranks import run

MIB = 2**20
# The second block keeps the first one's hole from growing, so the third does not fit there.
SCRIPT = """
import sys, time, psutil
from shardplan.runtime.cpu.malloc import keeping_freed_memory

MIB, process = 2**20, psutil.Process()
before = process.memory_info().rss
with keeping_freed_memory(before + int(sys.argv[1]) * MIB):
    first, second = b"x" * (120 * MIB), b"x" * (8 * MIB)
    del first
    third = b"x" * (130 * MIB)
    time.sleep(0.3)
    print(process.memory_info().rss - before)
"""


def growth_under(limit_mib):
    result = run([sys.executable, "-c", SCRIPT, limit_mib], timeout=60)
    assert result.returncode == 0, result.stderr
    return int(result.stdout) / MIB


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's malloc is set")
def test_freed_memory_is_kept_up_to_the_limit():
    assert growth_under(1000) > 250
    assert growth_under(200) < 200
