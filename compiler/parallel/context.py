"""Context parallelism: whether the job allows it, and how evenly it shares out attention."""

from collections.abc import Iterator

from shardplan.compiler.network import Network
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.graph import ModelGraph
from shardplan.schemas.graph.probe import Probe
from shardplan.schemas.plan.adapters import ResolvedPTuning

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
