"""Groups modules into units, orders them, and gives each weight its one owner."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from shardplan.compiler.network import Weight
from shardplan.compiler.parallel.fsdp_rules import FREE, KEEP
from shardplan.schemas.graph import ModelGraph
from shardplan.schemas.names import lineage, parent_of
from shardplan.schemas.plan.layout import ROOT_UNIT


@dataclass(frozen=True)
class Group:
    """A unit, before the mesh decides its kind."""

    modules: tuple[str, ...]
    frees_after_forward: bool

    @property
    def name(self) -> str:
        return "+".join(self.modules) or ROOT_UNIT


def _head_is_tied(graph: ModelGraph) -> bool:
    return any(
        {graph.embedding, graph.head} <= {parent_of(name) for name in (parameter.name, *parameter.aliases)}
        for parameter in graph.parameters
        if parameter.aliases
    )


def _tail(strategies: Mapping[str, str], graph: ModelGraph) -> Group | None:
    """The final norm and the head, with the embedding if it is tied: their backward follows their forward at once."""
    parents = {ancestor for name in strategies for ancestor in lineage(parent_of(name))}
    # A module with units inside it stays alone: grouped, it might have to be wrapped both before and after another.
    embedding, norm, head = (
        name if name in strategies and name not in parents else None
        for name in (graph.embedding, graph.final_norm, graph.head)
    )
    if head is None:
        return None
    tied = [embedding] if embedding is not None and _head_is_tied(graph) else []
    keeps = any(strategies[name] == KEEP for name in (*tied, head))
    kept_norm = [norm] if norm is not None and keeps and strategies[norm] == KEEP else []
    return Group((*tied, *kept_norm, head), frees_after_forward=not keeps)


def group_modules(strategies: Mapping[str, str], graph: ModelGraph) -> tuple[Group, ...]:
    """Children before parents, the root last."""
    tail = _tail(strategies, graph)
    grouped = tail.modules if tail else ()
    alone = [module.name for module in graph.modules if module.name in strategies and module.name not in grouped]
    deepest_first = sorted(alone, key=lambda name: -name.count("."))
    return (
        *([tail] if tail else []),
        *(Group((name,), frees_after_forward=strategies[name] == FREE) for name in deepest_first),
        Group(("",), frees_after_forward=False),
    )


def assign_owners(weights: Collection[Weight], groups: Sequence[Group]) -> dict[str, Group]:
    """The owner is the innermost unit that is gathered wherever the weight is used."""
    group_of = {module: group for group in groups for module in group.modules}

    def around(name: str) -> list[Group]:
        return [group_of[ancestor] for ancestor in lineage(parent_of(name)) if ancestor in group_of]

    return {
        weight.name: next(
            group for group in around(weight.name) if all(group in around(alias) for alias in weight.aliases)
        )
        for weight in weights
    }
