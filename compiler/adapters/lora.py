"""LoRA in all its variants."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import replace

from returns.result import Failure

from shardplan.compiler.adapters.fused import fused_widths, input_and_output_layers
from shardplan.compiler.adapters.fused_rank import fused_rank_notes
from shardplan.compiler.adapters.lora_pairs import LoraPair, expert_pairs
from shardplan.compiler.adapters.merging import lora_merge_errors
from shardplan.compiler.adapters.positions import tying_errors
from shardplan.compiler.adapters.request import Request, count_by_leaf, tie_weights
from shardplan.compiler.adapters.targets import ROLE_TARGETS, ExpertMatrix, Target, has_role_target, resolve_targets
from shardplan.compiler.network import Network, Weight
from shardplan.compiler.results import Checked, errors_of, unless
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.graph.modules import Linear
from shardplan.schemas.names import leaf_of, parent_of
from shardplan.schemas.plan.adapters import FusedLayer, ResolvedLora
from shardplan.schemas.spec.adapters import Lora, QLora


def _moved_into_base_layer(weight: Weight, wrapped: Container[str]) -> Weight:
    name, *aliases = (
        f"{parent_of(name)}.base_layer.{leaf_of(name)}" if parent_of(name) in wrapped else name for name in weight.names
    )
    return replace(weight, name=name, aliases=tuple(aliases))


def _pairs(lora: Lora | QLora, layers: Sequence[Linear], request: Request) -> Iterator[LoraPair]:
    is_nemo = lora.variant == "nemo"
    widths = {} if is_nemo else fused_widths(request.linears, request.graph)
    same_input: dict[str, tuple[Linear, ...]] = {}
    if is_nemo:
        for input_layers, _ in input_and_output_layers(layers, request.graph):
            # Latent attention also has layers that read a compressed input.
            group = tuple(layer for layer in input_layers if layer.inputs == input_layers[0].inputs)
            same_input |= {layer.name: group for layer in group}
    for layer in layers:
        yield LoraPair(
            layer,
            lora,
            # A fused layer that is targeted by name, and not by role, gets one pair, as in peft.
            widths=widths.get(layer.name, ()) if has_role_target(layer, lora.targets) else (),
            same_input=same_input.get(layer.name, (layer,)),
            is_tied=lora.weight_tying and layer.role in ROLE_TARGETS["attention"],
        )


def _with_lora(network: Network, lora: Lora | QLora, targets: Sequence[Target], request: Request) -> Network:
    pairs = list(_pairs(lora, [target for target in targets if isinstance(target, Linear)], request))
    matrices = [target for target in targets if isinstance(target, ExpertMatrix)]
    wrapped = {pair.layer.name: pair.wrapping for pair in pairs}
    groups = (tuple(layer.name for layer in pair.same_input) for pair in pairs if len(pair.same_input) > 1)
    resolved = ResolvedLora(
        scheme=lora.scheme,
        rank=lora.rank,
        alpha=lora.alpha or lora.rank,
        dropout=lora.dropout,
        dropout_position=lora.dropout_position,
        rslora=lora.rslora,
        dora=lora.dora,
        modules=tuple(wrapped),
        split=tuple(FusedLayer(name=pair.layer.name, widths=pair.widths) for pair in pairs if pair.widths),
        same_input=tuple(dict.fromkeys(groups)),
        position_strategy=lora.position_strategy,
        positioned=tuple(pair.layer.name for pair in pairs if pair.is_tied and lora.position_strategy),
        experts=tuple(matrix.name for matrix in matrices),
    )
    weights = (
        *tie_weights(keyed for pair in pairs for keyed in pair.weights()),
        *(weight for matrix in matrices for weight in expert_pairs(matrix, lora)),
    )
    covers = [count_by_leaf(wrapped)] if wrapped else []
    if matrices:
        covers.append(f"each of {matrices[0].experts.count} routed experts in {count_by_leaf(resolved.experts)}")
    moved = tuple(_moved_into_base_layer(weight, wrapped) for weight in network.weights)
    notes = (*network.notes, *fused_rank_notes(lora, resolved.split, targets, request))
    adapted = replace(network, weights=moved, wrapped=wrapped, notes=notes)
    return request.added(adapted, resolved, weights, "; ".join(covers))


def _option_errors(lora: Lora | QLora, request: Request) -> Iterator[Diagnostic]:
    yield from tying_errors(lora, request)
    if lora.dora and (lora.position_strategy or (lora.dropout and lora.dropout_position == "post")):
        message = "DoRA rescales a plain matrix, so it takes neither a position strategy nor dropout on its output"
        yield request.conflict("dora", message, "remove dora, or the other option")
    if lora.dora and request.degrees.tensor > 1:
        message = "DoRA needs the length of whole rows, which tensor parallelism splits"
        yield codes.ADAPTER_LAYOUT.at(f"{request.path}.dora", message, "use parallel.shard in place of tensor")


def _target_errors(lora: Lora | QLora, targets: Sequence[Target], request: Request) -> Iterator[Diagnostic]:
    matrices = [target for target in targets if isinstance(target, ExpertMatrix)]
    if lora.dora and matrices:
        message = f"DoRA has no form for fused experts, such as {matrices[0].name}"
        names = dict.fromkeys(".".join(matrix.name.split(".")[-2:]) for matrix in matrices)
        yield request.conflict("dora", message, f"add exclude: [{', '.join(names)}]")
    if lora.dropout and any(not matrix.experts.dispatchable for matrix in matrices):
        message = f"the experts of {request.graph.architecture} are adapted through their weights, without dropout"
        yield request.conflict("dropout", message, "set dropout to 0, or leave the MLP out of the targets")
    if lora.weight_tying and not any(target.role in ROLE_TARGETS["attention"] for target in targets):
        message = "weight tying applies to attention layers, and no target is one"
        yield request.conflict("weight_tying", message, "add attention to the targets")
    mamba_outputs = {
        f"{parent_of(each.name)}.out_proj" for each in request.graph.parameters if leaf_of(each.name) == "D"
    }
    if skipped := next((target.name for target in targets if target.name in mamba_outputs), None):
        message = f"peft cannot load an adapter on {skipped}, since Mamba's fused kernel would skip it"
        yield request.conflict("targets", message, "add exclude: [out_proj]")


def _merge_errors(lora: Lora | QLora, targets: Sequence[Target], request: Request) -> Iterator[Diagnostic]:
    if lora.merge:
        ties = (each.names for each in request.graph.parameters if each.aliases)
        yield from lora_merge_errors(request.path, lora.position_strategy, [each.name for each in targets], ties)


def attach_lora(network: Network, lora: Lora | QLora, request: Request) -> Checked[Network]:
    found = resolve_targets(lora, request)
    resolved = found.bind(lambda targets: unless(_target_errors(lora, targets, request), targets))
    merge_errors = _merge_errors(lora, found.value_or(()), request)
    if errors := (*_option_errors(lora, request), *merge_errors, *errors_of(resolved)):
        return Failure(errors)
    return resolved.map(lambda targets: _with_lora(network, lora, targets, request))
