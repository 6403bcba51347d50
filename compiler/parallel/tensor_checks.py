"""Whether tensor-parallel styles suit their layers, pair up, and divide the dims that they split."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

from shardplan.compiler.parallel.mesh import divisors
from shardplan.compiler.wording import either
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.graph import ModelGraph
from shardplan.schemas.graph.modules import Attention, Linear, Module
from shardplan.schemas.graph.probe import Flow, Probe
from shardplan.schemas.names import enclosing, generalize, parent_of
from shardplan.schemas.plan.layout import TensorStyle
from shardplan.schemas.spec import Spec

# These styles take and return replicated activations, so they need no partner layer.
SELF_CONTAINED = ("colwise_gather_output", "rowwise_split_input", "embedding_rowwise", "embedding_colwise")

Styles = Mapping[str, TensorStyle]


def shapes_by_name(graph: ModelGraph) -> dict[str, tuple[int, ...]]:
    return {name: each.shape for each in graph.parameters for name in each.names}


def split_width(name: str, style: TensorStyle, shapes: Mapping[str, tuple[int, ...]]) -> int:
    """The size of the dim that the style splits; 0 if it splits none."""
    shape = shapes.get(name) or shapes.get(f"{name}.weight")
    if not shape or style in ("mla_kv_a_proj", "local_params"):
        return 0
    if style.startswith("rowwise") or style == "embedding_colwise":
        return shape[-1]
    return shape[max(len(shape) - 2, 0)]


def _suits(style: TensorStyle, module: Module | None) -> bool:
    if module is None:
        return style == "colwise"
    if style.startswith("embedding"):
        return module.kind == "embedding"
    return style == "local_params" or (isinstance(module, Linear) and not module.transposed)


def _flows(graph: ModelGraph) -> tuple[Flow, ...]:
    return graph.probe.flows if isinstance(graph.probe, Probe) else ()


def rowwise_sources(styles: Styles, graph: ModelGraph) -> Iterator[tuple[str, str]]:
    """Pairs each rowwise layer with each module or parameter that feeds it, and so sees sharded activations."""
    sources = {flow.layer: flow.sources for flow in _flows(graph)}
    known = {*(module.name for module in graph.modules), *(parameter.name for parameter in graph.parameters)}
    blocks = set(graph.blocks)
    for layer in (name for name, style in styles.items() if style == "rowwise"):
        block = enclosing(layer, blocks) or ""
        prefix = generalize(block)
        for pattern in sources.get(generalize(layer), ()):
            source = block + pattern.removeprefix(prefix)
            if pattern.startswith(prefix) and source in known:
                yield layer, source


def _broken_flows(styles: Styles, graph: ModelGraph) -> Iterator[tuple[str, str]]:
    shapes = {parameter.name: parameter.shape for parameter in graph.parameters}
    for layer, source in rowwise_sources(styles, graph):
        is_parameter = source in shapes
        if not is_parameter and styles.get(source) not in ("colwise", "mla_kv_a_proj"):
            yield layer, f"is rowwise, but part of its input comes from {source}, which is not colwise"
        elif is_parameter and source not in styles:
            input_width = shapes.get(f"{layer}.weight", (0,))[-1]
            if input_width in shapes[source]:
                yield layer, f"is rowwise, but {source} acts on the whole width of its input"
    colwise = {generalize(name) for name, style in styles.items() if style == "colwise"}
    rowwise = {generalize(name) for name, style in styles.items() if style == "rowwise"}
    for flow in _flows(graph):
        if flow.layer in rowwise and flow.averages_width:
            yield flow.layer, "is rowwise, but its input depends on a mean over its whole width"
        if flow.layer not in rowwise and (colwise_sources := colwise.intersection(flow.sources)):
            yield flow.layer, f"is not rowwise, but its input comes from {min(colwise_sources)}, which is colwise"


def _mismatches(styles: Styles, graph: ModelGraph) -> Iterator[tuple[str, str]]:
    modules = {module.name: module for module in graph.modules}
    for name, style in styles.items():
        if not _suits(style, modules.get(name)):
            yield name, f"cannot be {style}: colwise and rowwise suit nn.Linear, and embedding styles nn.Embedding"
    for tied in graph.parameters:
        users = [parent_of(name) for name in tied.names if parent_of(name) in modules]
        if len({styles.get(user) for user in users} - set(SELF_CONTAINED)) > 1:
            yield users[0], f"shares its weight with {users[1]}, which has another style"
    scopes = {*graph.blocks, *(name for name, module in modules.items() if isinstance(module, Attention))}
    layers_by_scope: dict[str | None, dict[str, str]] = defaultdict(dict)
    for name, style in styles.items():
        if style in ("colwise", "rowwise") and name in modules:
            layers_by_scope[enclosing(name, scopes)][style] = name
    for layer_by_style in layers_by_scope.values():
        if "rowwise" not in layer_by_style:
            yield layer_by_style["colwise"], "is colwise, but no rowwise layer pairs with it"
        elif "colwise" not in layer_by_style:
            yield layer_by_style["rowwise"], "is rowwise, but no colwise layer pairs with it"
    yield from _broken_flows(styles, graph)


def _divisibility(styles: Styles, spec: Spec, graph: ModelGraph) -> Iterator[Diagnostic]:
    degree = spec.degrees.tensor
    shapes = shapes_by_name(graph)
    attentions = {module.name: module for module in graph.modules if isinstance(module, Attention)}
    widths = {name: split_width(name, style, shapes) for name, style in styles.items() if style not in SELF_CONTAINED}
    attention_of = {name: enclosing(name, attentions) for name, width in widths.items() if width}
    heads: set[tuple[int, str]] = set()
    for name in filter(None, attention_of.values()):
        heads |= {(attentions[name].heads, "query"), (attentions[name].kv_heads, "key/value")}
    head_counts = [count for count, _ in heads]
    legal = divisors(math.gcd(spec.cluster.devices, *widths.values(), *head_counts))
    hint = f"tensor may be {either(legal)} here"

    uneven_heads = [(count, kind) for count, kind in heads if count % degree]
    if uneven_heads:
        count, kind = min(uneven_heads)
        noun = "heads" if count > 1 else "head"
        message = f"tensor={degree} cannot split the {count} {kind} {noun} of {graph.architecture}"
        yield codes.TENSOR_SPLITS_HEAD.at("parallel.tensor", message, hint)
    first_of_width: dict[int, str] = {}
    for name, width in widths.items():
        # The error about the heads already covers the layers inside attention.
        if width % degree and not (uneven_heads and attention_of[name]):
            first_of_width.setdefault(width, name)
    for width, name in sorted(first_of_width.items()):
        message = f"tensor={degree} does not divide the width {width} of {generalize(name)}"
        yield codes.TENSOR_SPLITS_WIDTH.at("parallel.tensor", message, hint)


def tensor_errors(styles: Styles, spec: Spec, graph: ModelGraph) -> Iterator[Diagnostic]:
    blocks = set(graph.blocks)
    if not any(enclosing(name, blocks) for name in styles):
        message = f"{graph.architecture} declares no tensor-parallel plan that splits its blocks at this degree"
        hint = "tensor may only be 1 here, unless sharding.tensor gives styles; use shard instead"
        yield codes.NO_TENSOR_PLAN.at("parallel.tensor", message, hint)
        return
    path = "sharding.tensor" if spec.sharding.tensor else "parallel.tensor"
    first_of_pattern: dict[str, tuple[str, str]] = {}
    for name, why in _mismatches(styles, graph):
        first_of_pattern.setdefault(generalize(name), (name, why))
    for name, why in sorted(first_of_pattern.values()):
        hint = "set its style in sharding.tensor, then run `shardplan verify`; or use tensor: 1"
        yield codes.STYLE_MISMATCH.at(path, f"{name} {why}", hint)
    yield from _divisibility(styles, spec, graph)
