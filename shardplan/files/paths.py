"""Resolves the paths in a spec or a plan."""

import os
from pathlib import Path


def under(folder: Path, path: str) -> Path:
    """A relative path starts at `folder`. Only `~/` means a home folder."""
    return folder / (Path(path).expanduser() if path.startswith("~/") else path)


def way_between(start: Path, end: Path) -> str:
    """The relative path from `start` to `end`. Links are resolved first, or `..` could lead somewhere else."""
    return Path(os.path.relpath(end.resolve(), start.resolve())).as_posix()
