"""Bottleneck adapters: one on the output of each block's attention, and one on that of its MLP."""

from collections.abc import Hashable, Iterator

from shardplan.compiler.adapters.initializers import ONES, ZEROS, distribution_for
from shardplan.compiler.adapters.positions import is_concatenated, position_mlp, position_vector, tying_errors
from shardplan.compiler.adapters.request import Request, count_by_leaf, tie_weights
from shardplan.compiler.network import Network, Weight, is_called
from shardplan.compiler.results import Checked, unless
from shardplan.schemas.graph.modules import Experts, Role
from shardplan.schemas.names import enclosing, generalize, lineage, parent_of
from shardplan.schemas.plan.adapters import BottleneckSite, ResolvedBottleneck
from shardplan.schemas.spec.adapters import Bottleneck

_SLOTS = {Role.ATTENTION_DENSE: "adapter_1", Role.MLP_FC2: "adapter_2"}


def _sites(request: Request) -> tuple[BottleneckSite, ...]:
    graph, blocks = request.graph, set(request.graph.blocks)
    found: dict[str, tuple[str, int]] = {}
    for layer in request.linears:
        if layer.role in _SLOTS and (block := enclosing(layer.name, blocks)):
            found[f"{block}.{_SLOTS[layer.role]}"] = layer.name, layer.outputs
    width = next((layer.inputs for layer in request.linears if layer.name == graph.head), None)
    for experts in (each for each in graph.modules if isinstance(each, Experts) and is_called(each.name, graph)):
        if width and (block := enclosing(experts.name, blocks)):
            # The MLP is the whole mixture, shared experts included.
            mixture = next(name for name in lineage(experts.name) if parent_of(name) == block)
            found[f"{block}.{_SLOTS[Role.MLP_FC2]}"] = mixture, width
    return tuple(
        BottleneckSite(name=name, after=after, width=size)
        for name, (after, size) in found.items()
        if request.selects(name)
    )


def _weights(site: BottleneckSite, adapter: Bottleneck) -> Iterator[tuple[Hashable, Weight]]:
    """The site's weights, each with a key. Weights with the same key are tied."""
    name, width = site.name, site.width
    rank, strategy = adapter.rank, adapter.position_strategy
    inputs = 2 * width if is_concatenated(strategy) else width
    tieable = [
        Weight(f"{name}.down.weight", (rank, inputs), distribution_for(adapter.init_a, inputs, rank), trainable=True),
        Weight(f"{name}.up.weight", (width, rank), distribution_for(adapter.init_b, rank, width), trainable=True),
        *position_mlp(f"{name}.position", width, strategy),
    ]
    if adapter.norm_position:
        norm_width = inputs if adapter.norm_position == "pre" else width
        tieable.append(Weight(f"{name}.norm.weight", (norm_width,), ONES, trainable=True))
        tieable.append(Weight(f"{name}.norm.bias", (norm_width,), ZEROS, trainable=True))
    for weight in tieable:
        key = generalize(weight.name) if adapter.weight_tying else weight.name
        yield key, weight
    if strategy:
        yield name, position_vector(f"{name}.position", width)


def attach_bottleneck(network: Network, adapter: Bottleneck, request: Request) -> Checked[Network]:
    sites = _sites(request)
    resolved = ResolvedBottleneck(
        rank=adapter.rank,
        dropout=adapter.dropout,
        norm_position=adapter.norm_position,
        position_strategy=adapter.position_strategy,
        sites=sites,
    )
    weights = tie_weights(keyed for site in sites for keyed in _weights(site, adapter))
    errors = list(tying_errors(adapter, request))
    if not sites:
        errors.append(request.nothing_to_adapt("attention and MLPs"))
    return unless(
        errors, request.added(network, resolved, weights, f"after {count_by_leaf(site.after for site in sites)}")
    )
