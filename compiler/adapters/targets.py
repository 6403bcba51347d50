"""Resolves adapter targets, which are roles or module names, to linear layers."""

from collections.abc import Iterator, Sequence

from shardplan.compiler.network import in_tower, is_called
from shardplan.compiler.results import Checked, unless
from shardplan.compiler.wording import either, suggest
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.graph import Linear, ModelGraph, Role
from shardplan.schemas.names import generalize, leaf_of

ROLE_TARGETS: dict[str, tuple[Role, ...]] = {
    **{role.value: (role,) for role in Role},
    "attention": (Role.ATTENTION_QKV, Role.ATTENTION_DENSE),
    "mlp": (Role.MLP_FC1, Role.MLP_FC2),
    "all": tuple(Role),
}


def _is_named(name: str, target: str) -> bool:
    """A target is the end of a module's name, as in peft."""
    return f".{generalize(name) if '*' in target else name}".endswith(f".{target}")


def _matches(layer: Linear, target: str) -> bool:
    return layer.role in ROLE_TARGETS[target] if target in ROLE_TARGETS else _is_named(layer.name, target)


def _unmatched(path: str, target: str, layers: Sequence[Linear], graph: ModelGraph) -> Iterator[Diagnostic]:
    if any(_matches(layer, target) for layer in layers):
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


def resolve_targets(targets: Sequence[str], path: str, graph: ModelGraph) -> Checked[tuple[Linear, ...]]:
    layers = [module for module in graph.modules if isinstance(module, Linear) and is_called(module.name, graph)]
    errors = (
        error
        for index, target in enumerate(targets)
        for error in _unmatched(f"{path}.targets.{index}", target, layers, graph)
    )
    return unless(errors, tuple(layer for layer in layers if any(_matches(layer, target) for target in targets)))
