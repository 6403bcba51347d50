"""A change to a spec. A hint's text and the spec that is tried come from the same change."""

from collections.abc import Mapping
from typing import Any

from shardplan.schemas.base import Frozen
from shardplan.schemas.mesh import Parallel
from shardplan.schemas.spec import Spec

Change = Mapping[str, object]
"""Dotted keys, each with the value that a user would write."""


def mesh_change(parallel: Parallel) -> Change:
    degrees = {axis: degree for axis, degree in parallel if degree > 1}
    return {"parallel": degrees or {"shard": 1}}


def _as_yaml(value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {_as_yaml(inner)}" for key, inner in value.items()) + "}"
    if value is None:
        return "null"
    return str(value).lower() if isinstance(value, bool) else str(value)


def written(change: Change) -> str:
    """`cluster.nodes: 2 and parallel: auto`."""
    return " and ".join(f"{key}: {_as_yaml(value)}" for key, value in change.items())


def _with(section: Frozen | tuple[Any, ...], key: str, value: object) -> object:
    """The section's fields, or a list's entries, with the value at that dotted key."""
    name, _, rest = key.partition(".")
    if isinstance(section, tuple):
        return tuple(_with(each, rest, value) if str(index) == name else each for index, each in enumerate(section))
    return {**section.fields_except(name), name: _with(getattr(section, name), rest, value) if rest else value}


def applied(change: Change, spec: Spec) -> Spec:
    """The spec that the user would have after the change. It is validated as theirs would be."""
    for key, value in change.items():
        spec = Spec.model_validate(_with(spec, key, value))
    return spec
