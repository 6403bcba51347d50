"""Whether tensor-parallel styles suit their layers, pair up, and divide what they cut."""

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

# These take and return whole activations, so nothing around them needs to know.
SELF_CONTAINED = ("colwise_gather_output", "rowwise_split_input", "embedding_rowwise", "embedding_colwise")

Styles = Mapping[str, TensorStyle]


def shapes_by_name(graph: ModelGraph) -> dict[str, tuple[int, ...]]:
    return {name: each.shape for each in graph.parameters for name in (each.name, *each.aliases)}


def split_width(name: str, style: TensorStyle, shapes: Mapping[str, tuple[int, ...]]) -> int:
    """The size of the dim that the style cuts; 0 if it cuts none."""
    shape = shapes.get(name) or shapes.get(f"{name}.weight")
    if not shape or style in ("mla_kv_a_proj", "local_params"):
        return 0
    return shape[-1] if style.startswith("rowwise") or style == "embedding_colwise" else shape[max(len(shape) - 2, 0)]


def _suits(style: TensorStyle, module: Module | None) -> bool:
    if module is None:
        return style == "colwise"
    if style.startswith("embedding"):
        return module.kind == "embedding"
    return style == "local_params" or (isinstance(module, Linear) and not module.transposed)


def _flows(graph: ModelGraph) -> tuple[Flow, ...]:
    return graph.probe.flows if isinstance(graph.probe, Probe) else ()


def inside_splits(styles: Styles, graph: ModelGraph) -> Iterator[tuple[str, str]]:
    """Each rowwise layer with each thing that feeds it, which therefore sees only one rank's share of the width."""
    sources = {flow.layer: flow.sources for flow in _flows(graph)}
    known = {*(module.name for module in graph.modules), *(parameter.name for parameter in graph.parameters)}
    blocks = set(graph.blocks)
    for layer in (name for name, style in styles.items() if style == "rowwise"):
        block = enclosing(layer, blocks) or ""
        prefix = generalize(block)
        own = (
            block + pattern.removeprefix(prefix)
            for pattern in sources.get(generalize(layer), ())
            if pattern.startswith(prefix)
        )
        yield from ((layer, name) for name in own if name in known)


def _broken_flows(styles: Styles, graph: ModelGraph) -> Iterator[tuple[str, str]]:
    shapes = {parameter.name: parameter.shape for parameter in graph.parameters}
    for layer, source in inside_splits(styles, graph):
        if source not in shapes and styles.get(source) not in ("colwise", "mla_kv_a_proj"):
            yield layer, f"is rowwise, but part of its input comes from {source}, which is not colwise"
        elif source in shapes and source not in styles and shapes.get(f"{layer}.weight", (0,))[-1] in shapes[source]:
            yield layer, f"is rowwise, but {source} acts on the whole width of its input"
    cut = {generalize(name) for name, style in styles.items() if style == "colwise"}
    joined = {generalize(name) for name, style in styles.items() if style == "rowwise"}
    for flow in _flows(graph):
        if flow.layer in joined and flow.averages_width:
            yield flow.layer, "is rowwise, but its input depends on a mean over its whole width"
        if flow.layer not in joined and (cut_sources := sorted(cut.intersection(flow.sources))):
            yield flow.layer, f"is not rowwise, but its input comes from {cut_sources[0]}, which is colwise"


def _mismatches(styles: Styles, graph: ModelGraph) -> Iterator[tuple[str, str]]:
    modules = {module.name: module for module in graph.modules}
    for name, style in styles.items():
        if not _suits(style, modules.get(name)):
            yield name, f"cannot be {style}: colwise and rowwise suit nn.Linear, and embedding styles nn.Embedding"
    for tied in graph.parameters:
        users = [parent_of(name) for name in (tied.name, *tied.aliases) if parent_of(name) in modules]
        if len({styles.get(user) for user in users} - set(SELF_CONTAINED)) > 1:
            yield users[0], f"shares its weight with {users[1]}, which has another style"
    scopes = {*graph.blocks, *(name for name, module in modules.items() if isinstance(module, Attention))}
    ends: dict[str | None, dict[str, str]] = defaultdict(dict)
    for name, style in styles.items():
        if style in ("colwise", "rowwise") and name in modules:
            ends[enclosing(name, scopes)][style] = name
    for found in ends.values():
        if len(found) == 1:
            ((only, name),) = found.items()
            yield name, f"is {only}, but no {'rowwise' if only == 'colwise' else 'colwise'} layer pairs with it"
    yield from _broken_flows(styles, graph)


def _divisibility(styles: Styles, spec: Spec, graph: ModelGraph) -> Iterator[Diagnostic]:
    degree, model = spec.degrees.tensor, graph.architecture
    shapes = shapes_by_name(graph)
    attentions = {module.name: module for module in graph.modules if isinstance(module, Attention)}
    widths = {name: split_width(name, style, shapes) for name, style in styles.items() if style not in SELF_CONTAINED}
    inside = {name: enclosing(name, attentions) for name, width in widths.items() if width}
    heads = {
        (count, kind)
        for attention in (attentions[name] for name in set(inside.values()) if name is not None)
        for count, kind in ((attention.heads, "query"), (attention.kv_heads, "key/value"))
    }
    legal = divisors(math.gcd(spec.cluster.devices, *widths.values(), *(count for count, _ in heads)))
    hint = f"tensor may be {either(legal)} here"
    cut_heads = sorted((count, kind) for count, kind in heads if count % degree)
    for count, kind in cut_heads[:1]:
        message = f"tensor={degree} cannot split the {count} {kind} head{'s' * (count > 1)} of {model}"
        yield codes.TENSOR_SPLITS_HEAD.at("parallel.tensor", message, hint)
    uneven = {
        width: name for name, width in reversed(widths.items()) if width % degree and not (cut_heads and inside[name])
    }
    for width, name in sorted(uneven.items()):
        message = f"tensor={degree} does not divide the width {width} of {generalize(name)}"
        yield codes.TENSOR_SPLITS_WIDTH.at("parallel.tensor", message, hint)


def tensor_errors(styles: Styles, spec: Spec, graph: ModelGraph) -> Iterator[Diagnostic]:
    blocks = set(graph.blocks)
    if not any(enclosing(name, blocks) for name in styles):
        message = f"{graph.architecture} declares no tensor-parallel plan that cuts its blocks at this degree"
        hint = "tensor may only be 1 here, unless sharding.tensor gives styles; use shard instead"
        yield codes.NO_TENSOR_PLAN.at("parallel.tensor", message, hint)
        return
    path = "sharding.tensor" if spec.sharding.tensor else "parallel.tensor"
    first_of_each = {generalize(name): (name, why) for name, why in reversed(list(_mismatches(styles, graph)))}
    for name, why in sorted(first_of_each.values()):
        hint = "set its style in sharding.tensor, then run `shardplan verify`; or use tensor: 1"
        yield codes.STYLE_MISMATCH.at(path, f"{name} {why}", hint)
    yield from _divisibility(styles, spec, graph)
