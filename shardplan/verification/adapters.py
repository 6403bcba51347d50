"""A job's adapters, made to suit a miniature of its model."""

from shardplan.schemas.names import generalize
from shardplan.schemas.spec.adapters import Adapter, LowRank, PerLayer, PTuning, Selective

# A miniature has few positions.
_MOST_VIRTUAL_TOKENS = 4


def for_miniature(adapter: Adapter, blocks: int) -> Adapter:
    """Without dropout, which two runs would draw differently, and without saved weights, which have other shapes."""
    changes: dict[str, object] = {"dropout": 0.0, "init_from": None}
    if isinstance(adapter, PerLayer) and adapter.layers:
        changes["layers"] = tuple(sorted({min(layer, blocks - 1) for layer in adapter.layers}))
    if isinstance(adapter, LowRank | Selective):
        changes["targets"] = tuple(map(generalize, adapter.targets))
    if isinstance(adapter, LowRank):
        changes["exclude"] = tuple(name for name in adapter.exclude if name == generalize(name))
    if isinstance(adapter, PTuning):
        changes["virtual_tokens"] = min(adapter.virtual_tokens, _MOST_VIRTUAL_TOKENS)
    return adapter.model_copy(update={key: changes[key] for key in changes.keys() & type(adapter).model_fields})
