"""Which modules become FSDP units, and whether each reshards after the forward pass."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from shardplan.compiler.network import is_called
from shardplan.compiler.parallel.patterns import Names
from shardplan.compiler.results import Checked, unless
from shardplan.schemas import codes
from shardplan.schemas.base import Rule
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.graph import ModelGraph
from shardplan.schemas.names import generalize
from shardplan.schemas.plan import Decision
from shardplan.schemas.spec.sharding import Sharding

FREE, KEEP = "free_full_weight", "keep_full_weight"


@dataclass(frozen=True)
class UnitRules:
    strategies: Mapping[str, str]
    ignored: frozenset[str]
    """Base parameters and modules that no unit manages."""
    decisions: tuple[Decision, ...]


def _possible_units(graph: ModelGraph) -> Iterator[str]:
    return (module.name for module in graph.modules if module.kind != "container" and is_called(module.name, graph))


def _uncallable(rule: Rule, names: Names, containers: set[str], graph: ModelGraph) -> Iterator[Diagnostic]:
    path = f"sharding.units.{rule.pattern}"
    for name in names.matching(rule.pattern):
        if name in containers:
            inner = next((each for each in _possible_units(graph) if each.startswith(f"{name}.")), None)
            message = f"{name} is a bare container with no forward, so it cannot be a unit"
            hint = f"name its children: {generalize(inner)}" if inner else "remove the rule"
            yield codes.RULE_ON_CONTAINER.at(path, message, hint)
            return
        if not is_called(name, graph):
            message = f"the model never calls {name}, so its weights would not be gathered"
            yield codes.RULE_ON_CONTAINER.at(path, message, "name the module that uses its weights")
            return


def _errors(sharding: Sharding, names: Names, containers: set[str], graph: ModelGraph) -> Iterator[Diagnostic]:
    for rule in sharding.units:
        # A rule that matches nothing is told only of modules that can be units.
        known = names if names.matching(rule.pattern) else Names(_possible_units(graph))
        yield from known.check("sharding.units", (rule,), (FREE, KEEP), "module")
        yield from _uncallable(rule, names, containers, graph)
    overridden = names.assign(sharding.units)
    for rule in graph.declared.units:
        if rule.value not in (FREE, KEEP) and any(name not in overridden for name in names.matching(rule.pattern)):
            message = f"the model declares the unknown strategy {rule.value} for {rule.pattern}"
            hint = f"override it: sharding: {{units: {{{rule.pattern}: {FREE}}}}}"
            yield codes.UNKNOWN_STRATEGY.at("model.source", message, hint)


def _default_strategies(graph: ModelGraph) -> dict[str, str]:
    ends = {graph.embedding: FREE, graph.final_norm: KEEP, graph.head: KEEP}
    return dict.fromkeys(graph.blocks, FREE) | {name: strategy for name, strategy in ends.items() if name is not None}


def _resolve_ignored(sharding: Sharding, graph: ModelGraph) -> tuple[frozenset[str], list[Diagnostic]]:
    if not sharding.ignore:
        return frozenset(), []
    parameters = (name for parameter in graph.parameters for name in parameter.names)
    names = Names((*(module.name for module in graph.modules), *parameters))
    errors = [
        error
        for index, pattern in enumerate(sharding.ignore)
        for error in names.unmatched(f"sharding.ignore.{index}", pattern, "parameter or module")
    ]
    return frozenset(name for pattern in sharding.ignore for name in names.matching(pattern)), errors


def resolve_unit_rules(sharding: Sharding, graph: ModelGraph) -> Checked[UnitRules]:
    """The spec's rules beat the model's declared ones, which beat those derived from its structure."""
    names = Names(module.name for module in graph.modules)
    containers = {module.name for module in graph.modules if module.kind == "container"}
    declared = names.assign(graph.declared.units)
    wanted = _default_strategies(graph) | declared | names.assign(sharding.units)
    strategies = {name: strategy for name, strategy in wanted.items() if is_called(name, graph)}
    # Nothing calls a tower, so as a unit of its own it is never gathered.
    strategies |= dict.fromkeys(graph.towers, FREE)
    decisions: tuple[Decision, ...] = ()
    if undeclared := sorted({generalize(block) for block in graph.blocks if block not in declared}):
        choice = f"{FREE} for {', '.join(undeclared)}"
        decisions = (Decision(subject="units", choice=choice, reason="the model's own plan misses these blocks"),)
    ignored, ignore_errors = _resolve_ignored(sharding, graph)
    strategies = {name: strategy for name, strategy in strategies.items() if name not in containers}
    rules = UnitRules(strategies, ignored, decisions)
    return unless((*_errors(sharding, names, containers, graph), *ignore_errors), rules)
