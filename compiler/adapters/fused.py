"""Finds the parts of fused linear layers, such as a QKV or gate-and-up projection."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from shardplan.schemas.graph import ModelGraph
from shardplan.schemas.graph.modules import Attention, Linear, Role
from shardplan.schemas.graph.probe import Probe
from shardplan.schemas.names import enclosing, parent_of

_OUTPUT_ROLE = {Role.ATTENTION_QKV: Role.ATTENTION_DENSE, Role.MLP_FC1: Role.MLP_FC2}


def input_and_output_layers(
    layers: Sequence[Linear], graph: ModelGraph
) -> Iterator[tuple[list[Linear], Linear | None]]:
    """For each attention and each MLP: its input projections, and its output projection."""
    attentions = {module.name for module in graph.modules if isinstance(module, Attention)}
    found: dict[tuple[str, Role | None], list[Linear]] = defaultdict(list)
    for layer in layers:
        owner = enclosing(layer.name, attentions) or parent_of(layer.name)
        found[owner, layer.role].append(layer)
    for (owner, role), input_layers in found.items():
        if role in _OUTPUT_ROLE:
            output_layers = found.get((owner, _OUTPUT_ROLE[role]))
            yield input_layers, output_layers[0] if output_layers else None


def fused_widths(layers: Sequence[Linear], graph: ModelGraph) -> dict[str, tuple[int, ...]]:
    """The rows of query, key and value, or of gate and up, as a pattern that repeats."""
    order = graph.probe.fused_qkv if isinstance(graph.probe, Probe) else None
    attentions = {module.name: module for module in graph.modules if isinstance(module, Attention)}
    widths: dict[str, tuple[int, ...]] = {}
    for (first, *others), last in input_and_output_layers(layers, graph):
        if others or last is None or first.outputs <= last.inputs:
            continue
        if first.role == Role.MLP_FC1 and first.outputs == 2 * last.inputs:
            widths[first.name] = (last.inputs, last.inputs)
        elif first.role == Role.ATTENTION_QKV and order and (owner := enclosing(first.name, attentions)):
            keys = (first.outputs - last.inputs) // 2
            kv_heads = max(keys // max(attentions[owner].head_dim, 1), 1)
            groups = kv_heads if order == "grouped" else 1
            pattern = (last.inputs // groups, keys // groups, keys // groups)
            if sum(pattern) * groups == first.outputs:
                widths[first.name] = pattern
    return widths
