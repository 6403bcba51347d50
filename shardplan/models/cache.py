"""Where graphs are kept between commands."""

import hashlib
import os
from importlib.metadata import version
from pathlib import Path

from platformdirs import user_cache_path

# Raise it whenever the same config would give a different graph.
_GRAPH_REVISION = 13


def cache_folder() -> Path:
    override = os.environ.get("SHARDPLAN_CACHE")
    return Path(override) if override else user_cache_path("shardplan")


def graph_entry(*contents: str) -> Path:
    """The cache file for a model's files, under the installed transformers."""
    key = "\0".join((str(_GRAPH_REVISION), version("transformers"), *contents))
    return cache_folder() / "graphs" / f"{hashlib.sha256(key.encode()).hexdigest()}.json"
