"""The cache keys of what inspection records."""

from importlib.metadata import version
from pathlib import Path

from shardplan.files.cache import cache_entry

# Raise one whenever the same files would give a different record.
_GRAPH_REVISION = 14
_TOKENIZER_REVISION = 3


def graph_entry(*contents: str) -> Path:
    """The cache file for a model's files, under the installed transformers."""
    return cache_entry("graphs", str(_GRAPH_REVISION), version("transformers"), *contents)


def tokenizer_entry(*contents: str) -> Path:
    return cache_entry("tokenizers", str(_TOKENIZER_REVISION), *contents)
