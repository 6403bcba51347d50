"""How much memory this process and its siblings may use."""

from contextlib import suppress

from shardplan.files.cgroups import CGROUPS, own_cgroups


def _cgroup_limits() -> list[int]:
    """Containers and Slurm jobs are held to less than the machine has."""
    files = [CGROUPS / "memory" / "memory.limit_in_bytes", *(group / "memory.max" for group in own_cgroups())]
    limits = []
    for file in files:
        with suppress(OSError, ValueError):  # no limit is written as "max"
            limits.append(int(file.read_text()))
    return limits


def total_host_bytes() -> int:
    import psutil  # which `check` need not wait for

    return min([int(psutil.virtual_memory().total), *_cgroup_limits()])


def free_host_bytes() -> int:
    import psutil

    return int(psutil.virtual_memory().available)
