"""Adapts a job's adapter settings to a miniature of its model."""

from typing import Any

from shardplan.compiler.adapters.targets import PATTERN
from shardplan.schemas.names import generalize
from shardplan.schemas.plan import Plan
from shardplan.schemas.spec.adapters import Adapter, LowRank, PerLayer, PTuning, Selective

# A miniature has few positions.
_MOST_VIRTUAL_TOKENS = 4


def _trained_base_weights(plan: Plan) -> tuple[str, ...]:
    """As targets that hold for any number of blocks."""
    names = (each.origin.base_name for each in plan.layout.parameters if each.trainable)
    return tuple(dict.fromkeys(generalize(name) for name in names if name))


def for_miniature(adapter: Adapter, plan: Plan, blocks: int) -> Adapter:
    """Drops dropout, whose masks would differ between the runs, and `init_from`, whose weights would not fit."""
    changes: dict[str, Any] = {"dropout": 0.0, "init_from": None}
    if isinstance(adapter, PerLayer) and adapter.layers:
        changes["layers"] = tuple(sorted({max(min(layer, blocks - 1), -blocks) for layer in adapter.layers}))
    if isinstance(adapter, LowRank | Selective):
        changes["targets"] = tuple(map(generalize, adapter.targets))
    if isinstance(adapter, Selective) and any(target.startswith(PATTERN) for target in adapter.targets):
        changes["targets"] = _trained_base_weights(plan)  # a pattern may name blocks that the miniature lacks
    if isinstance(adapter, LowRank):
        changes["exclude"] = tuple(name for name in adapter.exclude if name == generalize(name))
    if isinstance(adapter, PTuning):
        changes["virtual_tokens"] = min(adapter.virtual_tokens, _MOST_VIRTUAL_TOKENS)
    applicable = {key: value for key, value in changes.items() if key in type(adapter).model_fields}
    return type(adapter)(**adapter.fields_except(*applicable), **applicable)
