"""LoRA, under the names that peft gives its parts."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import replace

from shardplan.compiler.adapters.targets import resolve_targets
from shardplan.compiler.network import Network, Weight, Wrapping
from shardplan.compiler.results import Checked
from shardplan.schemas.adapters import Lora, ResolvedLora
from shardplan.schemas.graph import Linear, ModelGraph
from shardplan.schemas.layout import Constant, Uniform
from shardplan.schemas.names import leaf_of, parent_of


def _wrapping(layer: str) -> Wrapping:
    return Wrapping(f"{layer}.base_layer", inputs=(f"{layer}.lora_A.default",), outputs=(f"{layer}.lora_B.default",))


def _moved_into_base_layer(weight: Weight, wrapped: Container[str]) -> Weight:
    name, *aliases = (
        f"{_wrapping(parent_of(name)).base}.{leaf_of(name)}" if parent_of(name) in wrapped else name
        for name in weight.names
    )
    return replace(weight, name=name, aliases=tuple(aliases))


def _factors(layer: Linear, rank: int) -> Iterator[Weight]:
    parts, bound = _wrapping(layer.name), layer.inputs**-0.5
    yield Weight(f"{parts.inputs[0]}.weight", (rank, layer.inputs), Uniform(low=-bound, high=bound), trainable=True)
    yield Weight(f"{parts.outputs[0]}.weight", (layer.outputs, rank), Constant(value=0), trainable=True)


def _with_lora(network: Network, lora: Lora, layers: Sequence[Linear]) -> Network:
    wrapped = {layer.name: _wrapping(layer.name) for layer in layers}
    resolved = ResolvedLora(rank=lora.rank, alpha=lora.alpha or lora.rank, dropout=lora.dropout, modules=tuple(wrapped))
    return Network(
        weights=(
            *(_moved_into_base_layer(weight, wrapped) for weight in network.weights),
            *(factor for layer in layers for factor in _factors(layer, lora.rank)),
        ),
        adapters=(*network.adapters, resolved),
        wrapped={**network.wrapped, **wrapped},
    )


def attach_lora(network: Network, lora: Lora, path: str, graph: ModelGraph) -> Checked[Network]:
    return resolve_targets(lora.targets, path, graph).map(lambda layers: _with_lora(network, lora, layers))
