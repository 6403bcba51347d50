"""The cache keys of what inspection records."""

from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from shardplan.files.cache import cache_entry

# Raise one whenever the same files would give a different record.
_GRAPH_REVISION = 22
_TOKENIZER_REVISION = 3


def graph_entry(*contents: str) -> Path:
    """The cache file for a model's files, under the installed transformers and torch."""
    entry = cache_entry("graphs", str(_GRAPH_REVISION), version("transformers"), *contents)
    try:
        return entry.with_stem(f"{entry.stem}-torch-{version('torch')}")
    except PackageNotFoundError:
        # Without torch no graph can be built, so one from any version will do.
        return max(entry.parent.glob(f"{entry.stem}-torch-*.json"), default=entry)


def tokenizer_entry(*contents: str) -> Path:
    return cache_entry("tokenizers", str(_TOKENIZER_REVISION), *contents)
