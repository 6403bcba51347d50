"""Extends a model's embedding and head to the tokens that the spec brings."""

from collections.abc import Iterator
from dataclasses import replace

from shardplan.compiler.network import Network, Weight, in_tower
from shardplan.compiler.passes.tokenizer import inspected_tokenizer
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.graph import ModelGraph, ModelLock
from shardplan.schemas.graph.families import LanguageModel
from shardplan.schemas.graph.modules import Linear, Module, Parameter
from shardplan.schemas.names import parent_of
from shardplan.schemas.origins import Extended, Stored
from shardplan.schemas.plan import Decision
from shardplan.schemas.spec import Spec


def _wanted_size(spec: Spec, lock: ModelLock) -> int:
    """Some models' own tokenizers have tokens that the model lacks. That alone extends nothing."""
    record, size = inspected_tokenizer(spec, lock), lock.graph.vocab_size
    if record is None or not (record.new_tokens or spec.tokenizer.add_tokens or spec.tokenizer.source):
        return size
    return max(record.size, size)


def _by_token(graph: ModelGraph) -> list[Parameter]:
    """The embedding's weight, and the head's weight and bias."""
    names = {f"{graph.embedding}.weight", f"{graph.head}.weight", f"{graph.head}.bias"}
    return [parameter for parameter in graph.parameters if names.intersection(parameter.names)]


def _obstacle(graph: ModelGraph) -> str | None:
    by_token = _by_token(graph)
    names = {name for parameter in by_token for name in parameter.names}
    if not {f"{graph.embedding}.weight", f"{graph.head}.weight"} <= names:
        return "it has no plain embedding and head"
    for parameter in by_token:
        if parameter.shape[:1] != (graph.vocab_size,):
            return f"{parameter.name} does not have one row for each token"
    embeddings = {module.name for module in graph.modules if module.kind == "embedding"}
    for parameter in graph.parameters:
        is_another_table = parent_of(parameter.name) in embeddings and parameter.name not in names
        # A table of positions may have that many rows by chance.
        is_by_token = parameter.shape[:1] == (graph.vocab_size,) and graph.vocab_size != graph.max_positions
        if is_another_table and is_by_token and not in_tower(parameter.name, graph):
            return f"{parameter.name} also has a row for each token"
    return None


def vocabulary_errors(spec: Spec, lock: ModelLock) -> Iterator[Diagnostic]:
    graph, size = lock.graph, _wanted_size(spec, lock)
    if size > graph.vocab_size and (obstacle := _obstacle(graph)):
        message = f"{graph.architecture} cannot grow from {graph.vocab_size:,} to {size:,} tokens: {obstacle}"
        yield codes.INVALID_VALUE.at("tokenizer", message, "use only tokens that the model has, such as reserved ones")


def extended_graph(spec: Spec, lock: ModelLock) -> ModelGraph:
    """The graph with a row for each of the tokenizer's tokens. Its config stays the model's own."""
    graph, size = lock.graph, _wanted_size(spec, lock)
    if size == graph.vocab_size or _obstacle(graph):
        return graph
    by_token = {parameter.name for parameter in _by_token(graph)}

    def extended_parameter(parameter: Parameter) -> Parameter:
        if parameter.name not in by_token:
            return parameter
        return Parameter(**parameter.fields_except("shape"), shape=(size, *parameter.shape[1:]))

    def extended_module(module: Module) -> Module:
        if isinstance(module, Linear) and module.name == graph.head:
            return Linear(**module.fields_except("outputs"), outputs=size)
        return module

    return ModelGraph(
        **graph.fields_except("family", "modules", "parameters"),
        family=LanguageModel(vocab_size=size),
        modules=tuple(map(extended_module, graph.modules)),
        parameters=tuple(map(extended_parameter, graph.parameters)),
    )


def with_extended_origins(network: Network, graph: ModelGraph, stored_size: int) -> Network:
    """`graph` is the extended one, and `stored_size` the vocabulary of the weight files."""
    if graph.vocab_size == stored_size:
        return network
    by_token = {parameter.name for parameter in _by_token(graph)}

    def extended(weight: Weight) -> Weight:
        if isinstance(weight.origin, Stored) and weight.origin.base_name in by_token:
            return replace(weight, origin=Extended(base_name=weight.origin.base_name, stored_rows=stored_size))
        return weight

    choice = f"extended from {stored_size:,} to {graph.vocab_size:,} tokens"
    decision = Decision(subject="vocabulary", choice=choice, reason="the tokenizer has tokens that the model lacks")
    return replace(network, weights=tuple(map(extended, network.weights)), decisions=(decision, *network.decisions))
