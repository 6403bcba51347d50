"""IA3: vectors that scale the keys, the values and what enters the MLP's last layer."""

import re
from collections.abc import Iterator
from dataclasses import replace

from shardplan.compiler.adapters.fused import fused_widths, input_and_output_layers
from shardplan.compiler.adapters.initializers import ONES
from shardplan.compiler.adapters.request import Request, count_by_leaf
from shardplan.compiler.network import Network, Weight, Wrapping
from shardplan.compiler.results import Checked, unless
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.graph.modules import Role
from shardplan.schemas.names import leaf_of
from shardplan.schemas.plan.adapters import ResolvedIa3, Scaled

# In latent attention, kv_b_proj makes the keys and values; kv_a_proj only compresses.
_KEYS_OR_VALUES = re.compile(r"(w?[kv]|key|value|kv|key_value|kv_b)(_proj|_lin)?")


def _scaled(request: Request) -> Iterator[Scaled]:
    widths = fused_widths(request.linears, request.graph)
    for layer in request.linears:
        if layer.role == Role.MLP_FC2:
            yield Scaled(name=layer.name, side="inputs", width=layer.inputs)
        elif layer.role == Role.ATTENTION_QKV and layer.name in widths:
            queries, keys, values = widths[layer.name]
            repeats = layer.outputs // (queries + keys + values)
            yield Scaled(name=layer.name, side="outputs", width=keys + values, skipped=queries, repeats=repeats)
        elif layer.role == Role.ATTENTION_QKV and _KEYS_OR_VALUES.fullmatch(leaf_of(layer.name)):
            yield Scaled(name=layer.name, side="outputs", width=layer.outputs)


def _errors(layers: tuple[Scaled, ...], request: Request) -> Iterator[Diagnostic]:
    scaled = {layer.name for layer in layers}
    for (first, *others), last in input_and_output_layers(request.linears, request.graph):
        is_fused = first.role == Role.ATTENTION_QKV and not others and last and first.outputs > last.inputs
        if is_fused and request.selects(first.name) and first.name not in scaled:
            message = f"it is not known which rows of {first.name} are keys and values"
            yield codes.TARGET_UNMATCHED.at(request.path, message, "use scheme: lora")
            return
    if not layers:
        yield request.nothing_to_adapt("key, value and MLP layers")


def _with_vector(wrapping: Wrapping, layer: Scaled, vector: str) -> Wrapping:
    if layer.side == "inputs":
        return replace(wrapping, input_slices=(*wrapping.input_slices, vector))
    return replace(wrapping, output_slices=(*wrapping.output_slices, vector))


def attach_ia3(network: Network, request: Request) -> Checked[Network]:
    layers = tuple(layer for layer in _scaled(request) if request.selects(layer.name))
    weights = [Weight(f"{each.name}.ia3.weight", (each.width * each.repeats,), ONES, trainable=True) for each in layers]
    wrapped = {
        layer.name: _with_vector(network.wrapped.get(layer.name, Wrapping(layer.name)), layer, vector.name)
        for layer, vector in zip(layers, weights, strict=True)
    }
    adapted = replace(network, wrapped={**network.wrapped, **wrapped})
    return unless(
        _errors(layers, request), request.added(adapted, ResolvedIa3(layers=layers), weights, count_by_leaf(wrapped))
    )
