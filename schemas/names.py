"""Dotted module and parameter names."""

from collections.abc import Container, Iterator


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
    return next((ancestor for ancestor in lineage(name) if ancestor in candidates), None)


def generalize(name: str) -> str:
    """The name with `*` for each layer number."""
    return ".".join("*" if part.isdigit() else part for part in name.split("."))
