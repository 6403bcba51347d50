"""Context parallelism: whether the job allows it, and how evenly it shares out attention."""

from collections.abc import Iterator

from shardplan.compiler.network import Network, is_called, without_base_layer
from shardplan.compiler.parallel.mesh import divisors
from shardplan.compiler.passes.attention import text_attention
from shardplan.compiler.wording import either
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.graph import ModelGraph
from shardplan.schemas.graph.modules import Attention
from shardplan.schemas.graph.probe import Probe
from shardplan.schemas.names import generalize, parent_of
from shardplan.schemas.plan.adapters import ResolvedPTuning
from shardplan.schemas.plan.context import HeadSplit
from shardplan.schemas.plan.layout import Layout

_INSTEAD = "use parallel.shard or parallel.tensor in its place"


def context_obstacle(graph: ModelGraph) -> str | None:
    """Why the model cannot work on a share of a row's tokens."""
    if not isinstance(graph.probe, Probe):
        return "only a language model whose miniature runs can be tested for it"
    if graph.probe.context is None:
        return "its lock file does not say whether it can; inspect the model again"
    return graph.probe.context.obstacle


def context_errors(degree: int, graph: ModelGraph, network: Network) -> Iterator[Diagnostic]:
    if degree == 1:
        return
    if obstacle := context_obstacle(graph):
        message = f"context={degree} does not apply to {graph.architecture}: {obstacle}"
        yield codes.CONTEXT_UNSUPPORTED.at("parallel.context", message, _INSTEAD)
    elif any(isinstance(adapter, ResolvedPTuning) for adapter in network.adapters):
        message = "ptuning puts its prompt before each example, which a rank has only a part of"
        yield codes.ADAPTER_LAYOUT.at("parallel.context", message, _INSTEAD)


def head_splits(graph: ModelGraph, layout: Layout) -> Iterator[tuple[Attention, HeadSplit]]:
    """How the context axis shares out the heads that tensor parallelism leaves to a rank, in each attention layer."""
    colwise = (without_base_layer(each.name) for each in layout.tensor_styles if each.style == "colwise")
    split = set(map(parent_of, colwise))
    for layer in text_attention(graph):
        shards = layout.mesh.tensor if layer.name in split else 1
        yield layer, HeadSplit(max(layer.heads // shards, 1), max(layer.kv_heads // shards, 1), layout.mesh.context)


def uneven_heads(graph: ModelGraph, layout: Layout) -> Iterator[Diagnostic]:
    degree = layout.mesh.context
    for layer, split in head_splits(graph, layout) if degree > 1 else ():
        if split.heads % degree and is_called(layer.name, graph):
            spare = 1 - split.heads / (split.local_heads * degree)
            message = (
                f"context={degree} does not divide the {split.heads} heads that a rank has in {generalize(layer.name)},"
                f" so {spare:.0%} of its attention is spare work"
            )
            hint = f"the result is the same. None is spare at {either(divisors(split.heads))}"
            yield codes.UNEVEN_HEADS.at("parallel.context", message, hint)
            return
