"""What adapters, and single trained layers, keep for the backward pass beyond what a frozen block does."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from shardplan.compiler.job import Job
from shardplan.schemas.base import DTYPE_BYTES
from shardplan.schemas.graph import Linear
from shardplan.schemas.layout import Layout
from shardplan.schemas.names import parent_of
from shardplan.schemas.resolved_adapters import ResolvedLora


@dataclass(frozen=True)
class AdapterUse:
    """Layers are named from their block."""

    readers: frozenset[str] = frozenset()
    """Linear layers whose input is kept."""
    kept: tuple[tuple[str, int], ...] = ()
    """Further bytes for each token, kept until the backward pass leaves that layer."""
    scratch: int = 0
    """Bytes that a layer needs while it runs, such as a dequantised weight."""


def adapter_uses(job: Job, layout: Layout, stage_of: Callable[[str], str]) -> Mapping[str, AdapterUse]:
    width, tensor = DTYPE_BYTES[job.spec.precision], layout.mesh.tensor
    layers = {module.name: module for module in job.placing.graph.modules if isinstance(module, Linear)}
    styles = {styled.name.partition(".base_layer")[0]: styled.style for styled in layout.tensor_styles}
    readers = {parent_of(each.origin) for each in layout.parameters if each.trainable and isinstance(each.origin, str)}
    kept: dict[str, int] = defaultdict(int)
    for adapter in (each for each in job.placing.network.adapters if isinstance(each, ResolvedLora)):
        for name in (each for each in adapter.modules if each in layers):
            kept[name] += adapter.rank * width
            if adapter.dropout:
                # Its own copy of the input, and a mask that is at most as large.
                kept[name] += layers[name].inputs // (tensor if styles.get(name) == "rowwise" else 1) * 2 * width
            else:
                readers.add(name)
    uses: dict[str, AdapterUse] = defaultdict(AdapterUse)
    for name in (each for each in layers if each in readers or each in kept):
        stage = stage_of(name)
        use, local = uses[stage], name.removeprefix(f"{stage}.")
        uses[stage] = AdapterUse(
            use.readers | ({local} if name in readers else set()), (*use.kept, (local, kept[name]))
        )
    return uses
