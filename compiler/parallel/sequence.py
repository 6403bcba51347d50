"""Sequence parallelism: whether the blocks are split along the sequence, and whose gradients that makes partial."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from shardplan.compiler.network import Network, called_blocks, without_base_layer
from shardplan.compiler.parallel.tensor import TensorPlan
from shardplan.schemas.graph import ModelGraph
from shardplan.schemas.graph.modules import Experts
from shardplan.schemas.graph.probe import Probe, SequenceProbe
from shardplan.schemas.names import enclosing, generalize
from shardplan.schemas.plan import Decision
from shardplan.schemas.plan.adapters import BottleneckSite, ResolvedBottleneck, ResolvedLora
from shardplan.schemas.plan.layout import SequenceSplit, Sublayer, TensorStyle
from shardplan.schemas.spec import Spec

Styles = Mapping[str, TensorStyle]


def _probed(graph: ModelGraph) -> SequenceProbe:
    if not isinstance(graph.probe, Probe):
        return SequenceProbe(obstacle="no miniature of it has run")
    return graph.probe.sequence or SequenceProbe(obstacle="its lock file does not say how; inspect the model again")


def _styles_by_sublayer(styles: Styles, sublayers: set[str]) -> dict[str | None, dict[str, TensorStyle]]:
    grouped: dict[str | None, dict[str, TensorStyle]] = defaultdict(dict)
    for name, style in styles.items():
        grouped[enclosing(name, sublayers)][name] = style
    return grouped


def _unpaired(grouped: Mapping[str | None, Styles], blocks: set[str]) -> Iterator[str]:
    """Layers whose split activations cross the end of a sublayer."""
    for sublayer, styles in grouped.items():
        if sublayer is None:
            yield from (name for name in styles if enclosing(name, blocks))
        elif styles.get(sublayer, "local_params") != "local_params":
            yield sublayer
        elif ("colwise" in styles.values()) != ("rowwise" in styles.values()):
            yield next(iter(styles))


def _scattering_layer(styles: Styles, probed: SequenceProbe) -> str | None:
    """The sublayer's one rowwise layer, if that is its last."""
    if any(style.startswith("embedding") for style in styles.values()):  # these expect a whole gradient
        return None
    rowwise = [name for name, style in styles.items() if style.startswith("rowwise")]
    return rowwise[0] if len(rowwise) == 1 and generalize(rowwise[0]) in probed.last_layers else None


def _bottlenecks(network: Network) -> Iterator[tuple[ResolvedBottleneck, BottleneckSite]]:
    for adapter in network.adapters:
        if isinstance(adapter, ResolvedBottleneck):
            yield from ((adapter, site) for site in adapter.sites)


def _dropouts(returning_shares: set[str], network: Network) -> Iterator[str]:
    """The adapters' dropout modules that act on a share."""
    for adapter in network.adapters:
        if isinstance(adapter, ResolvedLora) and adapter.drops_output:
            yield from (f"{name}.lora_output_dropout" for name in adapter.modules if name in returning_shares)
    for bottleneck, site in _bottlenecks(network):
        if bottleneck.dropout and site.after in returning_shares:
            yield f"{site.name}.dropout"


def _is_partial_by_scope(split: SequenceSplit, network: Network) -> dict[str, bool]:
    """For each block, sublayer and bottleneck, whether the weights that all ranks have get partial gradients there."""
    is_partial = dict.fromkeys(split.blocks, True)
    is_partial |= {sublayer.name: sublayer.scattered_by is not None for sublayer in split.sublayers}
    for _, site in _bottlenecks(network):
        # It runs where the output of its layer is, and a sublayer's output is a share.
        scope = enclosing(site.after, is_partial) or ""
        is_partial[site.name] = scope == site.after or is_partial.get(scope, False)
    return is_partial


def _with_decision(tensor: TensorPlan, choice: str, reason: str) -> TensorPlan:
    return replace(tensor, decisions=(Decision(subject="sequence_parallel", choice=choice, reason=reason),))


def _with_split(tensor: TensorPlan, split: SequenceSplit, network: Network) -> TensorPlan:
    scopes = _is_partial_by_scope(split, network)
    summed = set(tensor.summed)
    for weight in network.weights:
        if not weight.trainable or tensor.split_dim(weight.name, len(weight.shape)) is not None:
            continue
        uses = {scopes.get(enclosing(name, scopes) or "", False) for name in weight.names}
        if len(uses) > 1:
            reason = f"{generalize(weight.name)} is shared by a layer that would see a share and one that would not"
            return _with_decision(tensor, "off", reason)
        if True in uses:
            summed.update(weight.names)
    on = replace(tensor, sequence=split, summed=frozenset(summed))
    return _with_decision(on, "on", "each rank keeps the norms and residuals of only its share of the tokens")


def with_sequence_split(tensor: TensorPlan, spec: Spec, graph: ModelGraph, network: Network) -> TensorPlan:
    """`tensor` has the styles of the adapters too. The result has a decision, unless the question does not arise."""
    asked = spec.sharding.sequence_parallel
    if not tensor.styles or asked is False:
        return tensor
    probed = _probed(graph)
    if probed.obstacle:
        return _with_decision(tensor, "off", f"{graph.architecture} cannot be split so: {probed.obstacle}")

    blocks = called_blocks(graph)
    modules = {module.name: module for module in graph.modules}
    names = [name for name in modules if generalize(name) in probed.sublayers]
    sublayer_names = set(names)
    # A layer with LoRA has passed its style on to its base layer.
    styles = {without_base_layer(name): style for name, style in tensor.styles.items()}
    in_base_model = {*modules, *(parameter.name for parameter in graph.parameters)}
    grouped = _styles_by_sublayer({name: styles[name] for name in styles if name in in_base_model}, sublayer_names)
    if layer := next(_unpaired(grouped, set(blocks)), None):
        return _with_decision(tensor, "off", f"{generalize(layer)} is not split within one attention or MLP module")

    # Experts get whole gradients, which are too large to sum.
    with_experts = {enclosing(name, sublayer_names) for name, module in modules.items() if isinstance(module, Experts)}
    sublayers = tuple(
        Sublayer(name=name, scattered_by=None if name in with_experts else _scattering_layer(grouped[name], probed))
        for name in names
    )
    if asked == "auto" and not any(sublayer.scattered_by for sublayer in sublayers):
        return _with_decision(tensor, "off", "no attention or MLP ends with a rowwise layer, so it would add traffic")
    dropouts = tuple(_dropouts(SequenceSplit(blocks=blocks, sublayers=sublayers).returning_shares, network))
    return _with_split(tensor, SequenceSplit(blocks=blocks, sublayers=sublayers, dropouts=dropouts), network)
