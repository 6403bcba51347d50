"""QLoRA: LoRA on linear layers that are stored in NF4."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from returns.result import Failure

from shardplan.compiler.adapters.lora import attach_lora
from shardplan.compiler.adapters.request import Request, count_by_leaf
from shardplan.compiler.network import Network, Weight
from shardplan.compiler.results import Checked, errors_of
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.names import generalize, parent_of
from shardplan.schemas.plan import Decision
from shardplan.schemas.plan.adapters import ResolvedLora
from shardplan.schemas.plan.nf4 import Sections
from shardplan.schemas.spec.adapters import QLora

_NAMED_IN_REPORT = 6


def _packed(weight: Weight) -> Weight:
    size = sum(Sections.of(weight.elements).padded)
    return replace(weight, name=f"{parent_of(weight.name)}.packed", shape=(size,), unpacked=weight.shape)


def _largest_kinds(weights: Sequence[Weight]) -> list[str]:
    sizes: dict[str, int] = {}
    for weight in weights:
        kind = generalize(weight.origin.base_name or weight.name).removesuffix(".weight")
        sizes[kind] = sizes.get(kind, 0) + weight.elements
    return sorted(sizes, key=lambda kind: -sizes[kind])


def _report(network: Network, layers: Collection[str], request: Request) -> Network:
    kept = [weight for weight in network.weights if weight.origin.base_name and not weight.unpacked]
    share = sum(weight.elements for weight in kept) / sum(each.elements for each in request.graph.parameters)
    kinds = _largest_kinds(kept)
    named = ", ".join(kinds[:_NAMED_IN_REPORT]) + (" and smaller ones" if len(kinds) > _NAMED_IN_REPORT else "")
    stays = f"{share:.0%} of the weights stay unquantised: {named}"
    storage = "NF4 with 8-bit scales, stored and gathered as uint8, which mixed precision leaves alone"
    decisions = (
        Decision(subject="quantized", choice=count_by_leaf(layers) or "nothing", reason=storage),
        Decision(subject="unquantized", choice=stays, reason="only untied linear layers, and not the head, take NF4"),
    )
    warning = codes.MOSTLY_UNQUANTIZED.at(request.path, stays, "the memory estimate counts them at full width")
    notes = (*network.notes, warning) if share > 0.5 else network.notes
    return replace(network, decisions=(*network.decisions, *decisions), notes=notes)


def _quantized(network: Network, qlora: QLora, request: Request) -> Network:
    wanted = {
        f"{layer.name}.weight"
        for layer in request.linears
        if layer.name != request.graph.head and (qlora.quantize == "all" or layer.name in network.wrapped)
    }
    weights = tuple(
        _packed(weight) if weight.origin.base_name in wanted and not (weight.aliases or weight.keep_fp32) else weight
        for weight in network.weights
    )
    layers = tuple(parent_of(name) for weight in weights if weight.unpacked and (name := weight.origin.base_name))
    lora = network.adapters[-1].fields_except("quantized", "quantized_from")
    resolved = ResolvedLora(**lora, quantized=layers, quantized_from=request.compute_dtype)
    return _report(replace(network, weights=weights, adapters=(*network.adapters[:-1], resolved)), layers, request)


def _errors(request: Request) -> Iterator[Diagnostic]:
    if request.degrees.tensor > 1:
        message = "tensor parallelism cannot split a weight that is packed in NF4"
        yield codes.ADAPTER_LAYOUT.at(request.path, message, "use scheme: lora, or parallel.shard in place of tensor")


def attach_qlora(network: Network, qlora: QLora, request: Request) -> Checked[Network]:
    with_lora = attach_lora(network, qlora, request)
    if errors := (*_errors(request), *errors_of(with_lora)):
        return Failure(errors)
    return with_lora.map(lambda adapted: _quantized(adapted, qlora, request))
