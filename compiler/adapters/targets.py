"""Resolves adapter targets, which are roles, module names or patterns, to linear layers and expert matrices."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shardplan.compiler.adapters.request import Request
from shardplan.compiler.network import in_tower, is_called
from shardplan.compiler.results import Checked, unless
from shardplan.compiler.wording import either, suggest
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.graph import ModelGraph
from shardplan.schemas.graph.modules import Experts, Linear, Role
from shardplan.schemas.names import generalize, leaf_of, parent_of
from shardplan.schemas.spec.adapters import LowRank

ROLE_TARGETS: dict[str, tuple[Role, ...]] = {
    **{role.value: (role,) for role in Role},
    "attention": (Role.ATTENTION_QKV, Role.ATTENTION_DENSE),
    "mlp": (Role.MLP_FC1, Role.MLP_FC2),
    "all": tuple(Role),
}
ALL_LINEAR, PATTERN = "all-linear", "re:"
# Each matrix of fused experts: its role, and the names that it has in checkpoints.
_EXPERT_MATRICES = {
    "gate_up_proj": (Role.MLP_FC1, ("gate_proj", "up_proj", "w1", "w3")),
    "up_proj": (Role.MLP_FC1, ()),
    "down_proj": (Role.MLP_FC2, ("w2",)),
}


@dataclass(frozen=True)
class ExpertMatrix:
    name: str
    """The parameter."""
    role: Role
    inputs: int
    outputs: int
    experts: Experts


Target = Linear | ExpertMatrix


def _expert_matrices(graph: ModelGraph) -> Iterator[ExpertMatrix]:
    owners = {each.name: each for each in graph.modules if isinstance(each, Experts) and is_called(each.name, graph)}
    for parameter in graph.parameters if owners else ():
        experts, leaf = owners.get(parent_of(parameter.name)), leaf_of(parameter.name)
        if experts and leaf in _EXPERT_MATRICES and len(parameter.shape) == 3:
            inputs, outputs = parameter.shape[1:] if experts.transposed else parameter.shape[:0:-1]
            yield ExpertMatrix(parameter.name, _EXPERT_MATRICES[leaf][0], inputs, outputs, experts)


def _is_named(name: str, target: str) -> bool:
    """A target is the end of a module's name, or a pattern for all of it, as in peft."""
    if target.startswith(PATTERN):
        return re.fullmatch(target.removeprefix(PATTERN), name) is not None
    return f".{generalize(name) if '*' in target else name}".endswith(f".{target}")


def _matches(layer: Target, target: str, graph: ModelGraph) -> bool:
    if target in ROLE_TARGETS:
        return layer.role in ROLE_TARGETS[target]
    if target == ALL_LINEAR:
        return layer.name != graph.head
    leaves = _EXPERT_MATRICES[leaf_of(layer.name)][1] if isinstance(layer, ExpertMatrix) else ()
    return any(_is_named(name, target) for name in (layer.name, *(f"{parent_of(layer.name)}.{x}" for x in leaves)))


def has_role_target(layer: Linear, targets: Sequence[str]) -> bool:
    return any(layer.role in ROLE_TARGETS.get(target, ()) for target in targets)


def _broken_pattern(path: str, target: str) -> Iterator[Diagnostic]:
    try:
        re.compile(target.removeprefix(PATTERN) if target.startswith(PATTERN) else "")
    except (re.error, OverflowError, RecursionError) as error:
        yield codes.INVALID_VALUE.at(path, f"{target} is not a regular expression: {error}", "list module names")


def _unmatched(path: str, target: str, layers: Sequence[Target], graph: ModelGraph) -> Iterator[Diagnostic]:
    if any(_matches(layer, target, graph) for layer in layers):
        return
    roles = [name for name, wanted in ROLE_TARGETS.items() if any(layer.role in wanted for layer in layers)]
    options = [*roles, *dict.fromkeys(leaf_of(layer.name) for layer in layers)]
    hint = f"use {either(options)}" if options else "remove the adapter to fine-tune in full"
    named = next((module for module in graph.modules if _is_named(module.name, target)), None)
    if named is None or target in ROLE_TARGETS:
        problem, hint = f"matches no linear layer of {graph.architecture}", suggest(target, options, hint)
    elif in_tower(named.name, graph):
        problem = f"matches only layers that text does not reach, such as {named.name}"
    elif isinstance(named, Linear):
        problem = f"would have no effect: the model never calls {named.name}"
    else:
        problem = f"matches {named.name}, which is not a linear layer"
    yield codes.TARGET_UNMATCHED.at(path, f"target {target} {problem}", hint)


def resolve_targets(adapter: LowRank, request: Request) -> Checked[tuple[Target, ...]]:
    """In the model's order, each once."""
    graph = request.graph
    layers: list[Target] = [*request.linears, *_expert_matrices(graph)]
    lists = {"targets": adapter.targets, "exclude": adapter.exclude}
    places = {f"{request.path}.{key}.{index}": each for key in lists for index, each in enumerate(lists[key])}
    if broken := [error for path, target in places.items() for error in _broken_pattern(path, target)]:
        return unless(broken, ())
    errors = [error for path, target in places.items() for error in _unmatched(path, target, layers, graph)]
    chosen = tuple(
        layer
        for layer in layers
        if any(_matches(layer, target, graph) for target in adapter.targets)
        and not any(_matches(layer, target, graph) for target in adapter.exclude)
        and request.selects(layer.name)
    )
    return unless(errors or ([] if chosen else [request.nothing_to_adapt("its targets")]), chosen)
