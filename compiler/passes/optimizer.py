"""The optimizer's settings, and the group of each trained parameter."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import assert_never

from shardplan.compiler.adapters import is_full_fine_tuning
from shardplan.compiler.adapters.targets import pattern_errors
from shardplan.compiler.network import Network, Weight
from shardplan.compiler.weight_targets import hint_for_target, matches, modules_by_word
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.graph import ModelGraph
from shardplan.schemas.graph.modules import Experts, Linear
from shardplan.schemas.names import enclosing, leaf_of, parent_of
from shardplan.schemas.objectives import Reward, Sft
from shardplan.schemas.optimizers import AdamW, AdamW8bit, GroupSettings, Muon, Optimizer, ParameterGroup, Sgd
from shardplan.schemas.origins import RowsOf
from shardplan.schemas.plan.adapters import ResolvedMlpHead
from shardplan.schemas.spec import Spec

FULL_LR = 2e-5
ADAPTER_LR = 1e-4
# At the rates of supervised tuning, these objectives drive down the probability of both answers.
FULL_PREFERENCE_LR = 1e-6
ADAPTER_PREFERENCE_LR = 1e-5
# As in bitsandbytes. Smaller tensors save little, and norms and biases are sensitive to rounding.
_FEWEST_8BIT_ELEMENTS = 4096
_EXPERT_FACTOR = re.compile(r"_(lora_[AB])$")


def resolve_optimizer(spec: Spec) -> Optimizer:
    """The spec's optimizer, with its learning rate filled in."""
    optimizer = spec.train.optimizer
    if optimizer.lr is not None:
        return optimizer
    if isinstance(spec.objective, Sft | Reward):
        lr = FULL_LR if is_full_fine_tuning(spec) else ADAPTER_LR
    else:
        lr = FULL_PREFERENCE_LR if is_full_fine_tuning(spec) else ADAPTER_PREFERENCE_LR
    return type(optimizer)(**optimizer.fields_except("lr"), lr=lr)


def _trained(network: Network) -> list[Weight]:
    return [weight for weight in network.weights if weight.trainable]


def _experts_by_module(graph: ModelGraph) -> dict[str, int]:
    return {module.name: module.count for module in graph.modules if isinstance(module, Experts)}


def _is_stacked(weight: Weight, experts: dict[str, int]) -> bool:
    """Fused experts stack their weights on dim 0, so there a weight of two dims is a vector for each expert."""
    return weight.shape[:1] == (experts.get(parent_of(weight.name)),)


def decaying_weights(network: Network, graph: ModelGraph) -> set[str]:
    """Weight decay applies to matrices. Vectors, such as norms and biases, do not decay, and nor do token rows."""
    experts = _experts_by_module(graph)
    return {
        weight.name
        for weight in _trained(network)
        if len(weight.shape) > (2 if _is_stacked(weight, experts) else 1) and not isinstance(weight.origin, RowsOf)
    }


def _is_lookup_table(weight: Weight, embeddings: set[str]) -> bool:
    return isinstance(weight.origin, RowsOf) or any(parent_of(name) in embeddings for name in weight.names)


def _hidden_matrices(network: Network, graph: ModelGraph, embeddings: set[str]) -> set[str]:
    """The weights of linear maps, except those that give the model's output."""
    experts = _experts_by_module(graph)
    scoring = (name for each in network.adapters if isinstance(each, ResolvedMlpHead) for name in each.weights)
    outputs = {*filter(None, [graph.head]), *scoring}
    if graph.own_module:  # nothing says which layer is its head
        outputs.update([module.name for module in graph.modules if isinstance(module, Linear)][-1:])

    def is_hidden(weight: Weight) -> bool:
        if _is_stacked(weight, experts):
            return len(weight.shape) == 3
        is_linear_map = len(weight.shape) == 2 and leaf_of(weight.name).endswith("weight")
        is_output = any(enclosing(name, outputs) for name in weight.names)
        return is_linear_map and not is_output and not _is_lookup_table(weight, embeddings)

    return {weight.name for weight in _trained(network) if is_hidden(weight)}


def left_to_adamw(optimizer: Optimizer, network: Network, graph: ModelGraph) -> set[str]:
    """The trained weights that the optimizer does not suit. The layout has no say in this."""
    if isinstance(optimizer, AdamW | Sgd):
        return set()
    embeddings = {module.name for module in graph.modules if module.kind == "embedding"}
    match optimizer:
        case AdamW8bit():
            # The rows of an embedding go long without a gradient. transformers' Trainer keeps their state whole too.
            return {
                weight.name
                for weight in _trained(network)
                if weight.elements < _FEWEST_8BIT_ELEMENTS or _is_lookup_table(weight, embeddings)
            }
        case Muon():
            return {weight.name for weight in _trained(network)} - _hidden_matrices(network, graph, embeddings)
        case _:
            assert_never(optimizer)


def _has_transposed_experts(experts: Experts, shapes: Mapping[str, tuple[int, ...]]) -> bool:
    """Llama 4's do not say that they are. It shows in the gate and up halves, each as wide as the last input."""
    first, last = (shapes.get(f"{experts.name}.{leaf}") for leaf in ("gate_up_proj", "down_proj"))
    return experts.transposed or bool(first and last and first[1:] == (last[-1], 2 * last[-2]))


def _transposed_matrices(optimizer: Optimizer, network: Network, graph: ModelGraph) -> set[str]:
    """The trained weights that are stored as (inputs, outputs), if the optimizer asks. An adapter's own never are."""
    if not (isinstance(optimizer, Muon) and optimizer.scaling == "spectral"):
        return set()
    shapes = {each.name: each.shape for each in graph.parameters if len(each.shape) == 3}
    owners = {each.name for each in graph.modules if isinstance(each, Linear) and each.transposed}
    owners |= {
        each.name for each in graph.modules if isinstance(each, Experts) and _has_transposed_experts(each, shapes)
    }
    return {each.name for each in _trained(network) if (name := each.origin.base_name) and parent_of(name) in owners}


def _names_for_targets(weight: Weight) -> tuple[str, ...]:
    """`lora_B` also means the experts' factors. A wrapped layer, and token rows, go by the base weight's name too."""
    base_name = weight.origin.matrix.base_name if isinstance(weight.origin, RowsOf) else weight.origin.base_name
    return (*(_EXPERT_FACTOR.sub(r".\1", name) for name in weight.names), *filter(None, [base_name]))


def _own_settings(groups: Sequence[GroupSettings], network: Network, graph: ModelGraph) -> dict[str, int]:
    """For each weight that a group of the spec matches, the index of the first that does."""
    if not groups:
        return {}
    words, found = modules_by_word(graph), {}
    for weight in _trained(network):
        names = _names_for_targets(weight)
        for index, group in enumerate(groups):
            if any(matches(names, target, words) for target in group.targets):
                found[weight.name] = index
                break
    return found


def group_errors(optimizer: Optimizer, network: Network, graph: ModelGraph) -> Iterator[Diagnostic]:
    paths = {f"train.optimizer.groups.{index}": group for index, group in enumerate(optimizer.groups)}
    broken = [error for path, group in paths.items() for error in pattern_errors(f"{path}.targets", group.targets)]
    if broken or not paths:
        yield from broken
        return
    words, candidates = modules_by_word(graph), list(map(_names_for_targets, _trained(network)))
    used = set(_own_settings(optimizer.groups, network, graph).values())
    for index, (path, group) in enumerate(paths.items()):
        unmatched = [each for each in group.targets if not any(matches(names, each, words) for names in candidates)]
        for target in unmatched:
            place, hint = f"{path}.targets.{group.targets.index(target)}", hint_for_target(target, candidates, words)
            yield codes.TARGET_UNMATCHED.at(place, f"target {target} matches no weight that this job trains", hint)
        if index not in used and not unmatched:
            message = "earlier groups take every weight that this group matches"
            yield codes.TARGET_UNMATCHED.at(f"{path}.targets", message, "put the narrower group first")
        if group.adamw and isinstance(optimizer, Sgd):
            message = "a group can take AdamW only beside Muon or 8-bit AdamW"
            yield codes.INVALID_VALUE.at(f"{path}.adamw", message, "remove it")
        if group.lr and not (optimizer.lr and math.isfinite(group.lr / optimizer.lr)):
            message = f"a group's rate is a multiple of the optimizer's, which is {optimizer.lr:g}"
            hint = "set train.optimizer.lr. To train only some weights, use an adapter with scheme: selective"
            yield codes.INVALID_VALUE.at(f"{path}.lr", message, hint)


def _lr_ratio(group: GroupSettings, optimizer: Optimizer) -> float:
    if group.lr is not None and optimizer.lr:
        return group.lr / optimizer.lr
    return 1.0 if group.lr_ratio is None else group.lr_ratio


def parameter_groups(optimizer: Optimizer, network: Network, graph: ModelGraph) -> tuple[ParameterGroup, ...]:
    decaying = decaying_weights(network, graph) if optimizer.weight_decay else set()
    plain = left_to_adamw(optimizer, network, graph)
    own_settings = _own_settings(optimizer.groups, network, graph)
    transposed = _transposed_matrices(optimizer, network, graph)
    alike: dict[tuple[float, float, bool, bool], list[str]] = defaultdict(list)
    for name in (weight.name for weight in _trained(network)):
        decay, ratio = optimizer.weight_decay if name in decaying else 0.0, 1.0
        is_plain = name in plain
        if name in own_settings:
            group = optimizer.groups[own_settings[name]]
            decay, ratio = decay if group.weight_decay is None else group.weight_decay, _lr_ratio(group, optimizer)
            is_plain |= group.adamw
        alike[decay, ratio, is_plain, name in transposed and not is_plain].append(name)
    return tuple(
        ParameterGroup(
            weight_decay=decay, lr_ratio=ratio, plain_adamw=is_plain, transposed=is_transposed, parameters=tuple(names)
        )
        for (decay, ratio, is_plain, is_transposed), names in alike.items()
    )


def update_rules(optimizer: Optimizer, network: Network, graph: ModelGraph) -> dict[str, Optimizer]:
    """What updates each trained weight."""
    rules: dict[str, Optimizer] = {}
    for group in parameter_groups(optimizer, network, graph):
        rules |= dict.fromkeys(group.parameters, group.updated_by(optimizer))
    return rules
