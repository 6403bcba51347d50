"""Groups modules into units, orders them, and gives each weight its one owner."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from shardplan.compiler.network import Weight
from shardplan.compiler.parallel.fsdp_rules import FREE, KEEP
from shardplan.compiler.parallel.pipeline import pipeline_probe
from shardplan.schemas.graph import ModelGraph
from shardplan.schemas.names import enclosing, lineage, parent_of
from shardplan.schemas.plan.layout import ROOT_UNIT


@dataclass(frozen=True)
class ModuleGroup:
    """The modules of one unit, before the mesh decides between `fully_shard` and `replicate`."""

    modules: tuple[str, ...]
    reshard_after_forward: bool

    @property
    def name(self) -> str:
        return "+".join(self.modules) or ROOT_UNIT


def _head_is_tied(graph: ModelGraph) -> bool:
    for parameter in graph.parameters:
        if parameter.aliases:
            users = {parent_of(name) for name in parameter.names}
            if graph.embedding in users and graph.head in users:
                return True
    return False


def _tail(strategies: Mapping[str, str], graph: ModelGraph, is_pipelined: bool) -> ModuleGroup | None:
    """Groups the final norm, the head and a tied embedding, whose backward pass directly follows their forward."""
    parents = {ancestor for name in strategies for ancestor in lineage(parent_of(name))}
    # A module with units inside it stays alone: grouped, it might have to be wrapped both before and after another.
    groupable = strategies.keys() - parents
    embedding, norm, head = graph.embedding, graph.final_norm, graph.head
    if head is None or head not in groupable:
        return None
    if is_pipelined:  # the last stage has neither the embedding nor a norm without weights
        groupable &= set(pipeline_probe(graph).tail)
    tied = [embedding] if embedding in groupable and _head_is_tied(graph) else []
    keeps_gathered = any(strategies[name] == KEEP for name in (*tied, head))
    kept_norm = [norm] if keeps_gathered and norm in groupable and strategies[norm] == KEEP else []
    return ModuleGroup((*tied, *kept_norm, head), reshard_after_forward=not keeps_gathered)


def group_modules(strategies: Mapping[str, str], graph: ModelGraph, is_pipelined: bool) -> tuple[ModuleGroup, ...]:
    """Children before parents, the root last. In a pipeline, no unit but the root spans stages."""
    if is_pipelined:
        around_blocks = {ancestor for block in graph.blocks for ancestor in lineage(parent_of(block))}
        strategies = {name: strategy for name, strategy in strategies.items() if name not in around_blocks}
    tail = _tail(strategies, graph, is_pipelined)
    grouped = tail.modules if tail else ()
    alone = [module.name for module in graph.modules if module.name in strategies and module.name not in grouped]
    deepest_first = sorted(alone, key=lambda name: -name.count("."))
    return (
        *([tail] if tail else []),
        *(ModuleGroup((name,), reshard_after_forward=strategies[name] == FREE) for name in deepest_first),
        ModuleGroup(("",), reshard_after_forward=False),
    )


def assign_owners(weights: Collection[Weight], groups: Sequence[ModuleGroup]) -> dict[str, ModuleGroup]:
    """The owner is the innermost unit that is gathered wherever the weight is used."""
    group_of = {module: group for group in groups for module in group.modules}

    def around(name: str) -> list[ModuleGroup]:
        return [group_of[ancestor] for ancestor in lineage(parent_of(name)) if ancestor in group_of]

    def owner(weight: Weight) -> ModuleGroup:
        if not weight.aliases:
            return group_of[enclosing(parent_of(weight.name), group_of) or ""]
        candidates = around(weight.name)
        for alias in weight.aliases:
            candidates = [group for group in candidates if group in around(alias)]
        return candidates[0]

    return {weight.name: owner(weight) for weight in weights}
