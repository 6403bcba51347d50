"""What adapters, and single trained layers, keep for the backward pass beyond what a frozen block does."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from shardplan.compiler.adapters.positions import is_concatenated
from shardplan.compiler.job import Job
from shardplan.schemas.graph.modules import Experts, Linear
from shardplan.schemas.names import leaf_of, parent_of
from shardplan.schemas.plan.adapters import ResolvedAdapter, ResolvedBottleneck, ResolvedIa3, ResolvedLora
from shardplan.schemas.plan.layout import Layout
from shardplan.schemas.precision import DTYPE_BYTES


class Need(NamedTuple):
    """Of one layer, in values of the compute dtype."""

    layer: str
    keeps_input: bool = False
    """An input that other layers may share."""
    per_token: int = 0
    """Kept until the backward pass leaves the layer."""
    scratch: int = 0
    """While the layer runs, such as a dequantised weight."""
    is_in_experts: bool = False


@dataclass(frozen=True)
class _Widths:
    """On one rank."""

    job: Job
    layout: Layout
    layers: Mapping[str, Linear]
    styles: Mapping[str, str]

    def inputs(self, name: str) -> int:
        return self.layers[name].inputs // (self.layout.mesh.tensor if self.styles.get(name) == "rowwise" else 1)

    def outputs(self, name: str) -> int:
        return self.layers[name].outputs // (self.layout.mesh.tensor if self.styles.get(name) == "colwise" else 1)


def _lora(lora: ResolvedLora, widths: _Widths) -> Iterator[Need]:
    drops_input, drops_output = (bool(lora.dropout) and lora.dropout_position == side for side in ("pre", "post"))
    shares_mask = {name for group in lora.same_input for name in group[1:]}
    for name in (each for each in lora.modules if each in widths.layers):
        inputs, outputs = widths.inputs(name), widths.outputs(name)
        # Dropout keeps its own copy of the input, and a mask that is at most as large.
        dropped = 2 * inputs * (drops_input and name not in shares_mask) + outputs * drops_output
        # DoRA keeps the base's output and the update, and builds the adapted weight to take its norm.
        yield Need(
            name, not drops_input, lora.rank + dropped + 2 * outputs * lora.dora, 3 * inputs * outputs * lora.dora
        )
    for name in (each for each in lora.quantized if each in widths.layers):
        yield Need(name, keeps_input=True, scratch=widths.inputs(name) * widths.outputs(name))
    experts = {each.name: each for each in widths.job.placing.graph.modules if isinstance(each, Experts)}
    shapes = {each.name: each.shape for each in widths.layout.parameters}
    for name in (each for each in lora.experts if parent_of(each) in experts):
        owner, inputs, outputs = parent_of(name), shapes[f"{name}_lora_A"][2], shapes[f"{name}_lora_B"][1]
        values = (inputs * (1 + drops_input) + outputs * drops_output + lora.rank) * experts[owner].per_token
        sharing = widths.layout.mesh.tensor if owner in widths.layout.dispatched_experts else 1
        yield Need(owner, per_token=values // sharing, is_in_experts=True)


def _needs(adapter: ResolvedAdapter, widths: _Widths) -> Iterator[Need]:
    if isinstance(adapter, ResolvedLora):
        yield from _lora(adapter, widths)
    elif isinstance(adapter, ResolvedIa3):
        for scaled in (each for each in adapter.layers if each.name in widths.layers):
            is_on_inputs = scaled.side == "inputs"
            yield Need(scaled.name, is_on_inputs, 0 if is_on_inputs else widths.outputs(scaled.name))
    elif isinstance(adapter, ResolvedBottleneck):
        copies = 1 + bool(adapter.norm_position) + bool(adapter.dropout)
        doubled = 2 if is_concatenated(adapter.position_strategy) else 1
        for site in adapter.sites:
            yield Need(site.after, per_token=copies * doubled * site.width + 2 * adapter.rank)


def adapter_needs(job: Job, layout: Layout, stage_of: Callable[[str], str]) -> Mapping[str, list[Need]]:
    """By stage, with layers named from their block, and in bytes."""
    graph, size = job.placing.graph, DTYPE_BYTES[job.dtypes.compute]
    layers = {module.name: module for module in graph.modules if isinstance(module, Linear)}
    styles = {styled.name.partition(".base_layer")[0]: styled.style for styled in layout.tensor_styles}
    widths, present = _Widths(job, layout, layers, styles), {module.name for module in graph.modules}
    needs = [
        # A norm's weight needs what it multiplies.
        Need(
            parent_of(base_name),
            len(each.shape) == 2,
            each.elements * (len(each.shape) == 1 and leaf_of(base_name) != "bias"),
        )
        for each in layout.parameters
        if each.trainable and (base_name := each.origin.base_name) and job.placing.network.adapters
    ]
    needs += [need for adapter in job.placing.network.adapters for need in _needs(adapter, widths)]
    by_stage: dict[str, list[Need]] = defaultdict(list)
    for need in (each for each in needs if each.layer in present):
        stage = stage_of(need.layer)
        in_bytes = {"per_token": need.per_token * size, "scratch": need.scratch * size}
        by_stage[stage].append(need._replace(layer=need.layer.removeprefix(f"{stage}."), **in_bytes))  # type: ignore[arg-type]
    return by_stage
