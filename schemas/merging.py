"""Which of a model's weights take work to merge, for the export that shares it out and for its estimate."""

from collections.abc import Iterable, Sequence

from shardplan.schemas.names import lineage, parent_of
from shardplan.schemas.plan.adapters import ResolvedAdapter, spec_adapters
from shardplan.schemas.plan.layout import PlannedParameter


def weights_to_merge(adapters: Sequence[ResolvedAdapter], parameters: Iterable[PlannedParameter]) -> set[str]:
    """The live names of the base weights that are quantised, or whose module has an adapter in it."""
    names = [name for adapter in spec_adapters(adapters) for name in adapter.weights]
    names += [name for adapter in adapters for tie in adapter.ties for name in tie]
    adapted = {module for name in names for module in lineage(parent_of(name))}
    return {
        each.name
        for each in parameters
        if each.origin.base_name and (each.unpacked or parent_of(each.origin.base_name) in adapted)
    }
