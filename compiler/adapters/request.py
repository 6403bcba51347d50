"""What every scheme is given, and how it adds its result to the network."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from shardplan.compiler.network import Network, Weight, is_called
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.graph import FourBit, ModelGraph
from shardplan.schemas.graph.modules import Linear
from shardplan.schemas.mesh import Parallel
from shardplan.schemas.names import enclosing, leaf_of
from shardplan.schemas.plan import Decision
from shardplan.schemas.plan.adapters import ResolvedAdapter
from shardplan.schemas.precision import DType
from shardplan.schemas.spec.adapters import AdapterBase, Mergeable, PerLayer


@dataclass(frozen=True)
class Request:
    adapter: AdapterBase
    path: str
    """The adapter's place in the spec."""
    graph: ModelGraph
    degrees: Parallel
    compute_dtype: DType
    four_bit: FourBit | None = None
    """What the weights that the job starts from have in 4 bits."""

    @cached_property
    def linears(self) -> tuple[Linear, ...]:
        """The linear layers that the model calls."""
        graph = self.graph
        return tuple(each for each in graph.modules if isinstance(each, Linear) and is_called(each.name, graph))

    @cached_property
    def _layers(self) -> tuple[int, ...]:
        """The block numbers that the adapter is limited to. Empty: it has no limit."""
        if isinstance(self.adapter, PerLayer) and self.adapter.layers:
            return self.adapter.layers
        return ()

    @cached_property
    def _left_out(self) -> frozenset[str]:
        if not self._layers:
            return frozenset()
        blocks = self.graph.blocks
        return frozenset(blocks).difference(blocks[layer] for layer in self._layers)

    def selects(self, name: str) -> bool:
        """Whether `layers` lets the adapter act on this module or parameter."""
        return not self._left_out or enclosing(name, self._left_out) is None

    def layer_errors(self) -> Iterator[Diagnostic]:
        count = len(self.graph.blocks)
        for index, layer in enumerate(self._layers):
            if not -count <= layer < count:
                message = f"there is no layer {layer}: {self.graph.architecture} has {count}, counted from 0"
                hint = f"use 0 to {count - 1}, or -1 to -{count} from the last" if count else "remove layers"
                yield codes.INVALID_VALUE.at(f"{self.path}.layers.{index}", message, hint)

    def conflict(self, key: str, message: str, hint: str) -> Diagnostic:
        return codes.ADAPTER_CONFLICT.at(f"{self.path}.{key}" if key else self.path, message, hint)

    def nothing_to_adapt(self, wanted: str) -> Diagnostic:
        where = "the chosen layers of " if self._left_out else ""
        message = f"the adapter acts on {wanted}, and finds none in {where}{self.graph.architecture}"
        return codes.TARGET_UNMATCHED.at(self.path, message, "choose other layers or another scheme")

    def added(self, network: Network, resolved: ResolvedAdapter, weights: Sequence[Weight], covers: str) -> Network:
        """The network with the adapter. `weights` are all that it trains, and replace frozen ones of the same name."""
        trained = {weight.name: weight for weight in weights}
        completed = type(resolved)(
            **resolved.fields_except("init_from", "merge", "weights", "ties"),
            init_from=self.adapter.init_from,
            merge=isinstance(self.adapter, Mergeable) and self.adapter.merge,
            weights=tuple(trained),
            ties=tuple(each.names for each in weights if each.aliases and each.origin.base_name is None),
        )
        by_name = {weight.name: weight for weight in network.weights} | trained
        count = f"{sum(weight.elements for weight in weights):,} trained parameters"
        return replace(
            network,
            weights=tuple(by_name.values()),
            adapters=(*network.adapters, completed),
            decisions=(*network.decisions, Decision(subject=resolved.scheme, choice=covers, reason=count)),
        )


def tie_weights(weights: Iterable[tuple[Hashable, Weight]]) -> tuple[Weight, ...]:
    """Weights with the same key and shape become one, under the first one's name."""
    groups: dict[Hashable, list[Weight]] = {}
    for key, weight in weights:
        groups.setdefault((key, weight.shape), []).append(weight)
    return tuple(
        replace(first, aliases=tuple(each.name for each in rest)) if rest else first for first, *rest in groups.values()
    )


def count_by_leaf(names: Iterable[str]) -> str:
    """`30 q_proj, 30 v_proj`."""
    return ", ".join(f"{count} {leaf}" for leaf, count in Counter(map(leaf_of, names)).items())
