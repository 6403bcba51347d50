"""Selective tuning: some of the model's own weights are trained, and nothing is added."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from shardplan.compiler.adapters.request import Request, count_by_leaf
from shardplan.compiler.adapters.targets import ROLE_TARGETS
from shardplan.compiler.network import Network, Weight, in_tower
from shardplan.compiler.results import Checked, unless
from shardplan.compiler.wording import either, suggest
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.graph.modules import Parameter
from shardplan.schemas.names import enclosing, generalize, parent_of
from shardplan.schemas.plan.adapters import ResolvedSelective
from shardplan.schemas.spec.adapters import Selective


def _modules_by_word(request: Request) -> dict[str, set[str]]:
    """The modules that each model-independent target, such as `attention` or `norms`, refers to."""
    graph = request.graph
    words = {
        word: {layer.name for layer in request.linears if layer.role in roles} for word, roles in ROLE_TARGETS.items()
    }
    for word, kind in (("attention", "attention"), ("mlp", "experts")):
        whole = {module.name for module in graph.modules if module.kind == kind}
        words[word] |= whole
        words["all"] |= whole
    ends = {"embedding": graph.embedding, "head": graph.head, "final_norm": graph.final_norm}
    norms = {module.name for module in graph.modules if module.kind == "norm"}
    return words | {word: {name} for word, name in ends.items() if name} | {"norms": norms}


def _matches(parameter: Parameter, target: str, words: Mapping[str, set[str]]) -> bool:
    names = parameter.names
    if target in words:
        return any(enclosing(name, words[target]) for name in names)
    if "*" in target:
        names = tuple(map(generalize, names))
    return any(f".{target}." in f".{name}." for name in names)


def _errors(adapter: Selective, chosen: Sequence[Weight], request: Request) -> Iterator[Diagnostic]:
    if not chosen:
        yield request.nothing_to_adapt("its targets")
    if packed := next((weight for weight in chosen if weight.unpacked), None):
        message = f"{packed.origin.base_name} is quantised, so it cannot be trained"
        hint = "leave it out here, or give qlora quantize: targets and leave it out of those"
        if len(packed.unpacked or ()) == 3:
            hint = "leave it out here, or give qlora quantize_experts: false"
        yield request.conflict("targets", message, hint)


def _hint_for_target(target: str, candidates: Sequence[Parameter], words: Mapping[str, set[str]]) -> str:
    """Names only the targets that match something in this model."""
    usable = [word for word in words if any(_matches(each, word, words) for each in candidates)]
    parts = {part for each in candidates for part in each.name.split(".") if not part.isdigit()}
    return suggest(target, [*usable, *(parts - words.keys())], f"use {either([*usable, 'part of a name'])}")


def attach_selective(network: Network, adapter: Selective, request: Request) -> Checked[Network]:
    graph, words = request.graph, _modules_by_word(request)
    candidates = [each for each in graph.parameters if not each.fixed and not in_tower(each.name, graph)]
    matched = [{each.name for each in candidates if _matches(each, target, words)} for target in adapter.targets]
    unmatched = [
        codes.TARGET_UNMATCHED.at(
            f"{request.path}.targets.{index}",
            f"target {target} matches no trainable parameter of {graph.architecture}",
            _hint_for_target(target, candidates, words),
        )
        for index, (target, names) in enumerate(zip(adapter.targets, matched, strict=True))
        if not names
    ]
    wanted = {name for names in matched for name in names if request.selects(name)}
    chosen = [replace(weight, trainable=True) for weight in network.weights if weight.origin.base_name in wanted]
    covers = count_by_leaf(dict.fromkeys(parent_of(weight.origin.base_name or weight.name) for weight in chosen))
    return unless(
        unmatched or _errors(adapter, chosen, request), request.added(network, ResolvedSelective(), chosen, covers)
    )
