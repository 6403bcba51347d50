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
ALL_LINEAR = "all-linear"
LINEAR_MODULES = "linear-modules"
PATTERN = "re:"
# The matrices of fused experts: the role of each, and the other names that checkpoints give it.
_EXPERT_ROLES = {"gate_up_proj": Role.MLP_FC1, "up_proj": Role.MLP_FC1, "down_proj": Role.MLP_FC2}
_CHECKPOINT_NAMES = {"gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"), "down_proj": ("w2",)}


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
    if not owners:
        return
    for parameter in graph.parameters:
        experts = owners.get(parent_of(parameter.name))
        role = _EXPERT_ROLES.get(leaf_of(parameter.name))
        if experts and role and len(parameter.shape) == 3:
            _, rows, columns = parameter.shape
            inputs, outputs = (rows, columns) if experts.transposed else (columns, rows)
            yield ExpertMatrix(parameter.name, role, inputs, outputs, experts)


def matches_pattern(name: str, target: str) -> bool:
    """`target` starts with `re:`, and `pattern_errors` has passed it."""
    return re.fullmatch(target.removeprefix(PATTERN), name) is not None


def _is_named(name: str, target: str) -> bool:
    """A target is the end of a module's name, or a pattern for all of it, as in peft."""
    if target.startswith(PATTERN):
        return matches_pattern(name, target)
    if "*" in target:
        name = generalize(name)
    return f".{name}".endswith(f".{target}")


def _matches(layer: Target, target: str, graph: ModelGraph) -> bool:
    if target in ROLE_TARGETS:
        return layer.role in ROLE_TARGETS[target]
    if target in (ALL_LINEAR, LINEAR_MODULES):
        return layer.name != graph.head and (target == ALL_LINEAR or isinstance(layer, Linear))
    names = [layer.name]
    if isinstance(layer, ExpertMatrix):
        names += [f"{parent_of(layer.name)}.{leaf}" for leaf in _CHECKPOINT_NAMES.get(leaf_of(layer.name), ())]
    return any(_is_named(name, target) for name in names)


def has_role_target(layer: Linear, targets: Sequence[str]) -> bool:
    return any(layer.role in ROLE_TARGETS.get(target, ()) for target in targets)


def pattern_errors(path: str, targets: Sequence[str]) -> Iterator[Diagnostic]:
    """`path` is the list's place in the spec."""
    for index, target in enumerate(targets):
        try:
            re.compile(target.removeprefix(PATTERN) if target.startswith(PATTERN) else "")
        except (re.error, OverflowError, RecursionError) as error:
            message = f"{target} is not a regular expression: {error}"
            yield codes.INVALID_VALUE.at(f"{path}.{index}", message, "correct it, or list names")


def _unmatched(path: str, target: str, layers: Sequence[Target], graph: ModelGraph) -> Iterator[Diagnostic]:
    if any(_matches(layer, target, graph) for layer in layers):
        return
    roles = [name for name, wanted in ROLE_TARGETS.items() if any(layer.role in wanted for layer in layers)]
    options = [*roles, *dict.fromkeys(leaf_of(layer.name) for layer in layers)]
    hint = f"use {either(options)}" if options else "remove the adapter to fine-tune in full"
    named = next((module for module in graph.modules if _is_named(module.name, target)), None)
    if named is None or target in ROLE_TARGETS:
        problem = f"matches no linear layer of {graph.architecture}"
        hint = suggest(target, options, hint)
    elif in_tower(named.name, graph):
        problem = f"matches only layers that text does not reach, such as {named.name}"
    elif isinstance(named, Linear):
        problem = f"would have no effect: the model never calls {named.name}"
    else:
        problem = f"matches {named.name}, which is not a linear layer"
    yield codes.TARGET_UNMATCHED.at(path, f"target {target} {problem}", hint)


def resolve_targets(adapter: LowRank, request: Request) -> Checked[tuple[Target, ...]]:
    """The layers and expert matrices to adapt, in the model's order."""
    graph = request.graph
    layers: list[Target] = [*request.linears, *_expert_matrices(graph)]
    lists = {f"{request.path}.targets": adapter.targets, f"{request.path}.exclude": adapter.exclude}
    if broken := [error for path, targets in lists.items() for error in pattern_errors(path, targets)]:
        return unless(broken, ())
    places = {f"{path}.{index}": target for path, targets in lists.items() for index, target in enumerate(targets)}
    errors = [error for path, target in places.items() for error in _unmatched(path, target, layers, graph)]
    chosen = tuple(
        layer
        for layer in layers
        if any(_matches(layer, target, graph) for target in adapter.targets)
        and not any(_matches(layer, target, graph) for target in adapter.exclude)
        and request.selects(layer.name)
    )
    if not errors and not chosen:
        errors.append(request.nothing_to_adapt("its targets"))
    return unless(errors, chosen)
