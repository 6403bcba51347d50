"""Paths as a spec or a plan has them."""

from pathlib import Path


def under(folder: Path, path: str) -> Path:
    """A relative path starts at `folder`. Only `~/` means a home folder."""
    return folder / (Path(path).expanduser() if path.startswith("~/") else path)
