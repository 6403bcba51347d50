"""How many cores this process may use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress

from shardplan.files.cgroups import CGROUPS, own_cgroups


def _quotas() -> Iterator[int]:
    """A container may see all of its node's cores, and get the time of only a few."""
    version_1 = [CGROUPS / "cpu" / "cpu.cfs_quota_us", CGROUPS / "cpu" / "cpu.cfs_period_us"]
    for files in (version_1, *([group / "cpu.max"] for group in own_cgroups())):
        with suppress(OSError, ValueError):  # no limit is written as "max", or as -1
            quota, period = (int(word) for file in files for word in file.read_text().split())
            if quota > 0:
                yield math.ceil(quota / period)


def usable_cores() -> int:
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([visible, *_quotas()])


def cores_for_each(processes: int) -> int:
    return max(usable_cores() // processes, 1)
