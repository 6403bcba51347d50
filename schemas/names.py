"""Dotted module and parameter names."""

from collections.abc import Container, Iterator
from functools import lru_cache


def parent_of(name: str) -> str:
    return name.rpartition(".")[0]


def leaf_of(name: str) -> str:
    return name.rpartition(".")[2]


def lineage(name: str) -> Iterator[str]:
    """The name itself, then each ancestor, ending with the root's empty name."""
    while name:
        yield name
        name = parent_of(name)
    yield ""


def enclosing(name: str, candidates: Container[str]) -> str | None:
    """The nearest of `candidates` that is the name or one of its ancestors."""
    while name not in candidates:
        if not name:
            return None
        name = parent_of(name)
    return name


@lru_cache(maxsize=2**14)
def generalize(name: str) -> str:
    """The name with `*` for each layer number."""
    return ".".join("*" if part.isdigit() else part for part in name.split("."))
