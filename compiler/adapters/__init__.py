"""Attaches the spec's adapters to the graph. A scheme is a file here and a case in `_attach`."""

from collections.abc import Iterator
from typing import assert_never

from returns.result import Success

from shardplan.compiler.adapters.lora import attach_lora
from shardplan.compiler.network import Network, base_network
from shardplan.compiler.results import Checked, errors_of, unless
from shardplan.schemas import codes
from shardplan.schemas.adapters import Adapter, Lora, NoAdapter
from shardplan.schemas.diagnostic import Diagnostic, Diagnostics
from shardplan.schemas.graph import Experts, ModelGraph
from shardplan.schemas.names import enclosing
from shardplan.schemas.spec import Spec


def _attach(network: Network, adapter: Adapter, path: str, graph: ModelGraph) -> Checked[Network]:
    match adapter:
        case Lora():
            return attach_lora(network, adapter, path, graph)
        case NoAdapter():
            return Success(network)
        case _:
            assert_never(adapter)


def _repeats(spec: Spec) -> Iterator[Diagnostic]:
    schemes = [adapter.scheme for _, adapter in spec.adapters]
    for index, (path, adapter) in enumerate(spec.adapters):
        if adapter.scheme in schemes[:index]:
            yield codes.ADAPTER_CONFLICT.at(path, f"{adapter.scheme} is listed twice", "merge the two entries")


def is_full_fine_tuning(spec: Spec) -> bool:
    return all(isinstance(adapter, NoAdapter) for _, adapter in spec.adapters)


def attach_adapters(spec: Spec, graph: ModelGraph) -> Checked[Network]:
    network = base_network(graph, trainable=is_full_fine_tuning(spec))
    errors: Diagnostics = tuple(_repeats(spec))
    for path, adapter in spec.adapters:
        attached = _attach(network, adapter, path, graph)
        errors += errors_of(attached)
        network = attached.value_or(network)
    return unless(errors, network)


def unadapted_experts(network: Network, graph: ModelGraph) -> Iterator[Diagnostic]:
    experts = {module.name for module in graph.modules if isinstance(module, Experts)}
    if not experts or not network.adapters:
        return
    inside = [weight for weight in network.weights if enclosing(weight.name, experts)]
    if not any(weight.trainable for weight in inside):
        share = sum(weight.elements for weight in inside) / sum(each.elements for each in graph.parameters)
        message = f"the adapter does not cover the routed experts, which are {share:.0%} of the weights"
        yield codes.EXPERTS_NOT_ADAPTED.at("adapter", message, "fine-tune in full to train them")
