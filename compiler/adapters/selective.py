"""Selective tuning: some of the model's own weights are trained, and nothing is added."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from shardplan.compiler.adapters.request import Request, count_by_leaf
from shardplan.compiler.adapters.targets import pattern_errors
from shardplan.compiler.network import Network, Weight, in_tower
from shardplan.compiler.results import Checked, unless
from shardplan.compiler.weight_targets import hint_for_target, matches, modules_by_word
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.names import parent_of
from shardplan.schemas.plan.adapters import ResolvedSelective
from shardplan.schemas.spec.adapters import Selective


def _errors(adapter: Selective, chosen: Sequence[Weight], request: Request) -> Iterator[Diagnostic]:
    if not chosen:
        yield request.nothing_to_adapt("its targets")
    if packed := next((weight for weight in chosen if weight.unpacked), None):
        message = f"{packed.origin.base_name} is quantised, so it cannot be trained"
        hint = "leave it out here, or give qlora quantize: targets and leave it out of those"
        if len(packed.unpacked or ()) == 3:
            hint = "leave it out here, or give qlora quantize_experts: false"
        yield request.conflict("targets", message, hint)


def attach_selective(network: Network, adapter: Selective, request: Request) -> Checked[Network]:
    if broken := list(pattern_errors(f"{request.path}.targets", adapter.targets)):
        return unless(broken, network)
    graph, words = request.graph, modules_by_word(request.graph)
    candidates = [each for each in graph.parameters if not each.fixed and not in_tower(each.name, graph)]
    matched = [{each.name for each in candidates if matches(each.names, target, words)} for target in adapter.targets]
    unmatched = [
        codes.TARGET_UNMATCHED.at(
            f"{request.path}.targets.{index}",
            f"target {target} matches no trainable parameter of {graph.architecture}",
            hint_for_target(target, (each.names for each in candidates), words),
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
