"""QLoRA: LoRA on linear layers and fused experts that are stored in 4 or 8 bits."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from returns.result import Failure

from shardplan.compiler.adapters.lora import attach_lora
from shardplan.compiler.adapters.request import Request, count_by_leaf
from shardplan.compiler.network import Network, Weight, is_called
from shardplan.compiler.results import Checked, errors_of
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.graph.modules import Experts
from shardplan.schemas.names import generalize, parent_of
from shardplan.schemas.plan import Decision
from shardplan.schemas.plan.adapters import ResolvedAdapter, ResolvedLora
from shardplan.schemas.plan.packing import Packing, ValueType, packed_name
from shardplan.schemas.spec.adapters import QLora

_NAMED_IN_REPORT = 6


def _largest_kinds(weights: Sequence[Weight]) -> list[str]:
    sizes: dict[str, int] = {}
    for weight in weights:
        kind = generalize(weight.origin.base_name or weight.name).removesuffix(".weight")
        sizes[kind] = sizes.get(kind, 0) + weight.elements
    return sorted(sizes, key=lambda kind: -sizes[kind])


def _storage(lora: ResolvedLora) -> str:
    if lora.prequantized:
        return f"the checkpoint's own {lora.quantized_as.upper()} values and scales"
    return "int8 with a scale for each row" if lora.quantized_as == "int8" else "NF4 with 8-bit scales"


def _report(network: Network, lora: ResolvedLora, request: Request) -> Network:
    kept = [weight for weight in network.weights if weight.origin.base_name and not weight.unpacked]
    share = sum(weight.elements for weight in kept) / sum(each.elements for each in request.graph.parameters)
    kinds = _largest_kinds(kept)
    named = ", ".join(kinds[:_NAMED_IN_REPORT]) + (" and smaller ones" if len(kinds) > _NAMED_IN_REPORT else "")
    stays = f"{share:.0%} of the weights stay unquantised: {named}"
    storage = f"{_storage(lora)}, stored and gathered as uint8, which mixed precision leaves alone"
    covers = [count_by_leaf(lora.quantized)] if lora.quantized else []
    if lora.quantized_experts:
        covers.append(f"each expert apart in {count_by_leaf(lora.quantized_experts)}")
    reason = "only untied linear layers and fused experts, and not the head, are quantised"
    if lora.prequantized:
        reason += ", and only those that the checkpoint has in 4 bits"
    decisions = (
        Decision(subject="quantized", choice="; ".join(covers) or "nothing", reason=storage),
        Decision(subject="unquantized", choice=stays, reason=reason),
    )
    warning = codes.MOSTLY_UNQUANTIZED.at(request.path, stays, "the memory estimate counts them at full width")
    notes = (*network.notes, warning) if share > 0.5 else network.notes
    return replace(network, decisions=(*network.decisions, *decisions), notes=notes)


def _with_format(lora: ResolvedAdapter, qlora: QLora, request: Request) -> ResolvedLora:
    stored = request.four_bit
    own_values: ValueType = "nf4" if qlora.bits == 4 else "int8"
    return ResolvedLora(
        **lora.fields_except(),
        quantized_from=request.compute_dtype,
        quantized_as=stored.values if stored else own_values,
        prequantized=stored is not None,
        double_quantized=stored.double_quantized if stored else True,
    )


def _packings(network: Network, qlora: QLora, lora: ResolvedLora, request: Request) -> dict[str, Packing]:
    """For each weight that the spec would have quantised, by its name in the base model."""
    graph, takes_all = request.graph, qlora.quantize == "all"
    packings = {
        f"{layer.name}.weight": lora.linear_packing(layer.outputs, layer.inputs)
        for layer in request.linears
        if layer.name != graph.head and (takes_all or layer.name in network.wrapped)
    }
    experts = {each.name for each in graph.modules if isinstance(each, Experts) and is_called(each.name, graph)}
    for parameter in graph.parameters if qlora.quantize_experts else ():
        has_matrices = len(parameter.shape) == 3 and min(parameter.shape[1:]) > 1
        if has_matrices and parent_of(parameter.name) in experts and (takes_all or parameter.name in lora.experts):
            packings[parameter.name] = lora.expert_packing(*parameter.shape[1:])
    if request.four_bit:
        return {name: packings[name] for name in request.four_bit.weights if name in packings}
    return packings


def _packed(weight: Weight, packing: Packing | None) -> Weight:
    if packing is None or weight.aliases or weight.keep_fp32:
        return weight
    shape = (*weight.shape[:-2], packing.size)
    return replace(weight, name=packed_name(weight.name), shape=shape, unpacked=weight.shape, packing=packing)


def _quantized(network: Network, qlora: QLora, request: Request) -> Network:
    *others, attached = network.adapters
    lora = _with_format(attached, qlora, request)
    packings = _packings(network, qlora, lora, request)
    weights = tuple(_packed(weight, packings.get(weight.origin.base_name or "")) for weight in network.weights)
    dims = {name: len(each.unpacked) for each in weights if each.unpacked and (name := each.origin.base_name)}
    resolved = ResolvedLora(
        **lora.fields_except(),
        quantized=tuple(parent_of(name) for name, count in dims.items() if count == 2),
        quantized_experts=tuple(name for name, count in dims.items() if count == 3),
    )
    return _report(replace(network, weights=weights, adapters=(*others, resolved)), resolved, request)


def _errors(qlora: QLora, request: Request) -> Iterator[Diagnostic]:
    if request.four_bit and qlora.bits != 4:
        message = f"the checkpoint is in 4 bits, and {qlora.bits} would only round its values again"
        yield request.conflict("bits", message, "remove bits, or use the model's bf16 checkpoint")


def attach_qlora(network: Network, qlora: QLora, request: Request) -> Checked[Network]:
    with_lora = attach_lora(network, qlora, request)
    if errors := (*_errors(qlora, request), *errors_of(with_lora)):
        return Failure(errors)
    return with_lora.map(lambda adapted: _quantized(adapted, qlora, request))
