"""What adapters, fp8 and single trained layers need beyond what the traced block does."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from shardplan.compiler.adapters.positions import is_concatenated
from shardplan.compiler.job import Job
from shardplan.compiler.memory.sizes import FP32
from shardplan.compiler.network import without_base_layer
from shardplan.schemas.graph.modules import Experts, Linear
from shardplan.schemas.names import leaf_of, parent_of
from shardplan.schemas.plan.adapters import (
    ResolvedAdapter,
    ResolvedBottleneck,
    ResolvedIa3,
    ResolvedLora,
    tunes_whole_model,
)
from shardplan.schemas.plan.layout import Layout
from shardplan.schemas.plan.packing import Packing
from shardplan.schemas.precision import DTYPE_BYTES


class LayerNeed(NamedTuple):
    """The extra memory that one layer needs: in elements at first, and in bytes once `adapter_needs` returns it."""

    layer: str
    keeps_input: bool = False
    """The layer saves its input, which other layers may save too."""
    per_token: int = 0
    """Kept until the backward pass leaves the layer."""
    scratch: int = 0
    """Alive only while the layer runs, such as a dequantised weight."""
    scratch_per_token: int = 0
    is_in_experts: bool = False


@dataclass(frozen=True)
class _LocalWidths:
    """The widths of the linear layers on one tensor-parallel rank."""

    job: Job
    layout: Layout
    layers: Mapping[str, Linear]
    styles: Mapping[str, str]
    returning_shares: Collection[str]

    def token_shards(self, name: str) -> int:
        """Among how many ranks sequence parallelism splits the module's output."""
        return self.layout.mesh.tensor if name in self.returning_shares else 1

    def inputs(self, name: str) -> int:
        return self.layers[name].inputs // (self.layout.mesh.tensor if self.styles.get(name) == "rowwise" else 1)

    def outputs(self, name: str) -> int:
        return self.layers[name].outputs // (self.layout.mesh.tensor if self.styles.get(name) == "colwise" else 1)


def _lora(lora: ResolvedLora, widths: _LocalWidths) -> Iterator[LayerNeed]:
    shares_mask = {name for group in lora.same_input for name in group[1:]}
    for name in lora.modules:
        if name not in widths.layers:
            continue
        inputs, outputs = widths.inputs(name), widths.outputs(name)
        per_token = lora.rank
        scratch = 0
        if lora.drops_input and name not in shares_mask:
            per_token += 2 * inputs  # dropout's own copy of the input, and a mask that is at most as large
        if lora.drops_output:
            per_token += outputs // widths.token_shards(name)
        if lora.dora:
            # DoRA saves the base's output and the update, and builds the adapted weight to take its norm.
            per_token += 2 * outputs
            scratch = 3 * inputs * outputs
        yield LayerNeed(name, keeps_input=not lora.drops_input, per_token=per_token, scratch=scratch)


def _dequantizing(packing: Packing, matrices: int, job: Job) -> int:
    """The matrices at full width, and what it takes to make them, in elements of the compute dtype."""
    element_bytes = DTYPE_BYTES[job.dtypes.compute]
    extra_bytes = 0
    if packing.has_narrow_blocks and element_bytes < FP32:
        extra_bytes = packing.elements * FP32
    elif packing.values != "int8" and matrices > 1:  # the kernel takes a copy of the values, and the scales in fp32
        extra_bytes = packing.sections.values + FP32 * packing.elements // packing.values_per_scale
    return matrices * (packing.elements + extra_bytes // element_bytes)


def _quantized(job: Job, layout: Layout) -> Iterator[LayerNeed]:
    mesh, dispatched = layout.mesh, set(layout.dispatched_experts)
    for weight in job.placing.network.weights:
        if (packing := weight.packing) is None:
            continue
        module = parent_of(weight.origin.base_name or "")
        if len(weight.shape) == 2:
            local_experts = weight.shape[0] // (mesh.expert if module in dispatched else 1)
            yield LayerNeed(module, scratch=_dequantizing(packing, local_experts, job), is_in_experts=True)
            continue
        if (dim := job.placing.tensor.split_dim(weight.name, dims=2)) is not None:
            packing = packing.shard(dim, mesh.tensor)
        yield LayerNeed(module, keeps_input=True, scratch=_dequantizing(packing, 1, job))


def _expert_lora(lora: ResolvedLora, job: Job, layout: Layout) -> Iterator[LayerNeed]:
    experts = {module.name: module for module in job.placing.graph.modules if isinstance(module, Experts)}
    shapes = {parameter.name: parameter.shape for parameter in layout.parameters}
    for name in lora.experts:
        owner = parent_of(name)
        if owner not in experts:
            continue
        _, _, inputs = shapes[f"{name}_lora_A"]
        _, outputs, _ = shapes[f"{name}_lora_B"]
        per_expert = inputs + lora.rank
        if lora.drops_input:
            per_expert += inputs
        if lora.drops_output:
            per_expert += outputs
        token_shards = layout.mesh.tensor if owner in layout.dispatched_experts else 1
        yield LayerNeed(owner, per_token=per_expert * experts[owner].per_token // token_shards, is_in_experts=True)


def _needs(adapter: ResolvedAdapter, widths: _LocalWidths) -> Iterator[LayerNeed]:
    if isinstance(adapter, ResolvedLora):
        yield from _lora(adapter, widths)
        yield from _expert_lora(adapter, widths.job, widths.layout)
    elif isinstance(adapter, ResolvedIa3):
        for scaled in adapter.layers:
            if scaled.name not in widths.layers:
                continue
            if scaled.side == "inputs":
                yield LayerNeed(scaled.name, keeps_input=True)
            else:
                yield LayerNeed(scaled.name, per_token=widths.outputs(scaled.name))
    elif isinstance(adapter, ResolvedBottleneck):
        copies = 1
        if adapter.norm_position:
            copies += 1
        if adapter.dropout:
            copies += 1
        if is_concatenated(adapter.position_strategy):
            copies *= 2
        for site in adapter.sites:
            yield LayerNeed(
                site.after, per_token=(copies * site.width + 2 * adapter.rank) // widths.token_shards(site.after)
            )


def _fp8(name: str, widths: _LocalWidths) -> LayerNeed:
    """Uncompiled, a cast makes two fp32 copies of its tensor. torchao saves the input even for a frozen weight."""
    inputs, outputs = widths.inputs(name), widths.outputs(name)
    return LayerNeed(name, keeps_input=True, scratch=4 * inputs * outputs, scratch_per_token=4 * max(inputs, outputs))


def _trained_base_layers(layout: Layout) -> Iterator[LayerNeed]:
    for parameter in layout.parameters:
        if parameter.trainable and (base_name := parameter.origin.base_name):
            # The gradient of a norm's weight needs the values that the weight multiplies.
            is_norm_weight = len(parameter.shape) == 1 and leaf_of(base_name) != "bias"
            per_token = parameter.elements if is_norm_weight else 0
            yield LayerNeed(parent_of(base_name), keeps_input=len(parameter.shape) == 2, per_token=per_token)


def adapter_needs(
    job: Job, layout: Layout, in_fp8: Collection[str], section_of: Callable[[str], str]
) -> Mapping[str, list[LayerNeed]]:
    """The needs of each section, in bytes, with each layer named relative to its section."""
    by_section: dict[str, list[LayerNeed]] = defaultdict(list)
    graph, adapters = job.placing.graph, job.placing.network.adapters
    if not adapters and not in_fp8:
        return by_section
    layers = {module.name: module for module in graph.modules if isinstance(module, Linear)}
    styles = {without_base_layer(styled.name): styled.style for styled in layout.tensor_styles}
    widths = _LocalWidths(job, layout, layers, styles, layout.sequence.returning_shares if layout.sequence else ())
    needs = [] if tunes_whole_model(adapters) else list(_trained_base_layers(layout))
    needs += _quantized(job, layout)
    needs += (_fp8(name, widths) for name in sorted(in_fp8))
    for adapter in adapters:
        needs += _needs(adapter, widths)

    element_bytes = DTYPE_BYTES[job.dtypes.compute]
    module_names = {module.name for module in graph.modules}
    for need in needs:
        if need.layer in module_names:
            section = section_of(need.layer)
            in_bytes = need._replace(
                layer=need.layer.removeprefix(f"{section}."),
                per_token=need.per_token * element_bytes,
                scratch=need.scratch * element_bytes,
                scratch_per_token=need.scratch_per_token * element_bytes,
            )
            by_section[section].append(in_bytes)
    return by_section
