"""The control groups that limit this process, as in a container or a Slurm job."""

from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def own_cgroups() -> list[Path]:
    """The folders of its group under cgroups v2, and of each group above that."""
    try:
        own = Path(_MEMBERSHIP.read_text().strip().rpartition("::/")[2])
    except OSError:
        return []
    return [CGROUPS / group for group in (own, *own.parents)]
