"""Targets that pick weights: a role that means the same in every model, a part of a name, or a pattern."""

from collections.abc import Iterable, Mapping, Sequence

from shardplan.compiler.adapters.targets import PATTERN, ROLE_TARGETS, matches_pattern
from shardplan.compiler.network import is_called
from shardplan.compiler.wording import either, suggest
from shardplan.schemas.graph import ModelGraph
from shardplan.schemas.graph.modules import Linear
from shardplan.schemas.names import enclosing, generalize

Words = Mapping[str, set[str]]


def modules_by_word(graph: ModelGraph) -> Words:
    """The modules that each model-independent target, such as `attention` or `norms`, refers to."""
    linears = [each for each in graph.modules if isinstance(each, Linear) and is_called(each.name, graph)]
    words = {word: {layer.name for layer in linears if layer.role in roles} for word, roles in ROLE_TARGETS.items()}
    for word, kind in (("attention", "attention"), ("mlp", "experts")):
        whole = {module.name for module in graph.modules if module.kind == kind}
        words[word] |= whole
        words["all"] |= whole
    ends = {"embedding": graph.embedding, "head": graph.head, "final_norm": graph.final_norm}
    norms = {module.name for module in graph.modules if module.kind == "norm"}
    return words | {word: {name} for word, name in ends.items() if name} | {"norms": norms}


def matches(names: Sequence[str], target: str, words: Words) -> bool:
    """`names` are those of one weight."""
    if target in words:
        return any(enclosing(name, words[target]) for name in names)
    if target.startswith(PATTERN):
        return any(matches_pattern(name, target) for name in names)
    if "*" in target:
        names = tuple(map(generalize, names))
    return any(f".{target}." in f".{name}." for name in names)


def hint_for_target(target: str, candidates: Iterable[Sequence[str]], words: Words) -> str:
    """Names only the targets that match one of the candidates, each of which is the names of a weight."""
    candidates = list(candidates)
    if target.startswith(PATTERN) and candidates:
        return f"a pattern must match the whole of a name, such as {candidates[len(candidates) // 2][0]}"
    usable = [word for word in words if any(matches(names, word, words) for names in candidates)]
    parts = {part for names in candidates for name in names for part in name.split(".") if not part.isdigit()}
    return suggest(target, [*usable, *sorted(parts - words.keys())], f"use {either([*usable, 'part of a name'])}")
