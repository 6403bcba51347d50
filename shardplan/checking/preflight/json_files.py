"""Finds a damaged file among the small ones that come with a model."""

import json
from pathlib import Path

from shardplan.files.weight_headers import is_lfs_pointer


def damage_in(file: Path) -> str | None:
    content = file.read_bytes()
    if is_lfs_pointer(content):
        return f"{file} is a Git LFS pointer"
    try:
        if file.suffix == ".json":
            json.loads(content)
    except (ValueError, RecursionError) as error:
        return f"{file} is truncated or damaged: {error}"
    return None
