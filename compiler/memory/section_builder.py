"""Assigns a layout's parameters, FSDP units and tensor-parallel styles to sections, and sizes each section."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from shardplan.compiler.job import Job
from shardplan.compiler.memory.adapters import LayerNeed, adapter_needs
from shardplan.compiler.memory.sections import STEM, TAIL, Divisors, Exchanged, Section, Work
from shardplan.compiler.memory.sizes import LocalParameter, UnitBytes
from shardplan.compiler.network import in_tower, is_called, without_base_layer
from shardplan.compiler.parallel.context import head_splits
from shardplan.compiler.passes.precision import fp8_layers
from shardplan.schemas.graph.activations import ON_SHARES
from shardplan.schemas.graph.modules import Attention, Experts, Linear, Role
from shardplan.schemas.names import enclosing, parent_of
from shardplan.schemas.plan.adapters import ResolvedMlpHead
from shardplan.schemas.plan.context import HeadSplit
from shardplan.schemas.plan.layout import Layout, Sublayer, Unit

# Routing is never quite even, so the busiest rank's experts get more than their share of the tokens.
_ROUTING_IMBALANCE = 1 + 1 / 16


def _sections_by_module(job: Job, blocks: Iterable[str], is_pipelined: bool) -> dict[str, str]:
    graph = job.placing.graph
    ends = {graph.embedding: STEM, graph.final_norm: TAIL, graph.head: TAIL}
    for adapter in job.placing.network.adapters:
        if isinstance(adapter, ResolvedMlpHead):
            ends |= dict.fromkeys(adapter.weights, TAIL)
    if is_pipelined:
        ends |= {name: TAIL for name in job.placing.ends.tail if not enclosing(name, job.placing.ends.stem)}
    return {block: block for block in blocks} | {name: section for name, section in ends.items() if name}


def _is_mostly_trained(parameters: Sequence[LocalParameter]) -> bool:
    base = [local for local in parameters if local.parameter.origin.base_name]
    trained_elements = sum(local.gathered for local in base if local.parameter.trainable)
    return 2 * trained_elements > sum(local.gathered for local in base)


class SectionBuilder:
    """A section's name is that of its block, or STEM or TAIL."""

    def __init__(self, job: Job, layout: Layout, blocks: Iterable[str]) -> None:
        graph = job.placing.graph
        self._job = job
        self._graph = graph
        self._layout = layout
        self._mesh = layout.mesh
        self._sections = _sections_by_module(job, blocks, is_pipelined=layout.mesh.pipeline > 1)
        self._module_names = {module.name for module in graph.modules}
        self._experts = {module.name: module for module in graph.modules if isinstance(module, Experts)}
        self._dispatched = set(layout.dispatched_experts)
        self._in_fp8 = {layer.name for layer in fp8_layers(graph, job.dtypes)}
        self._adapters = adapter_needs(job, layout, self._in_fp8, self._section_of)

        self._parameters: dict[str, list[LocalParameter]] = defaultdict(list)
        self._parameters_by_unit: dict[str | None, list[LocalParameter]] = defaultdict(list)
        self._assign_parameters()
        self._tied_head = next(filter(self._is_tied_to_head, self._parameters[STEM]), None)

        self._units: dict[str, dict[str, UnitBytes]] = defaultdict(dict)
        self._outer_units: list[Unit] = []
        self._assign_units()

        self._styles: dict[str, dict[str, str]] = defaultdict(dict)
        for styled in layout.tensor_styles:
            self._styles[self._section_of(styled.name)][without_base_layer(styled.name)] = styled.style
        self._sublayers: dict[str, list[Sublayer]] = defaultdict(list)
        for sublayer in layout.sequence.sublayers if layout.sequence else ():
            self._sublayers[self._enclosing_section(sublayer.name) or ""].append(sublayer)
        self._attention_widths: Counter[str] = Counter()
        self._key_widths: Counter[str] = Counter()
        for module in graph.modules:
            if isinstance(module, Attention) and is_called(module.name, graph):
                self._attention_widths[self._section_of(module.name)] += module.heads * module.head_dim
                self._key_widths[self._section_of(module.name)] += module.kv_heads * module.head_dim
        self._head_splits: dict[str, list[tuple[Attention, HeadSplit]]] = defaultdict(list)
        for layer, split in head_splits(graph, layout) if self._mesh.context > 1 else ():
            if is_called(layer.name, graph):
                self._head_splits[self._section_of(layer.name)].append((layer, split))

    def _enclosing_section(self, name: str) -> str | None:
        return self._sections.get(enclosing(name, self._sections) or "")

    def _section_of(self, name: str) -> str:
        """Whatever lies in no section is counted in the stem."""
        return self._enclosing_section(name) or STEM

    def _assign_parameters(self) -> None:
        for parameter in self._layout.parameters:
            local = LocalParameter.of(parameter, self._mesh)
            self._parameters[self._section_of(parameter.name)].append(local)
            self._parameters_by_unit[parameter.unit].append(local)

    def _names(self, local: LocalParameter) -> Sequence[str]:
        return next((tie for tie in self._layout.ties if tie[0] == local.parameter.name), (local.parameter.name,))

    def _is_tied_to_head(self, local: LocalParameter) -> bool:
        return any(self._section_of(name) == TAIL for name in self._names(local))

    def _is_shared_by_ends(self, local: LocalParameter) -> bool:
        return self._job.placing.ends.share(self._names(local))

    def _section_of_unit(self, modules: Sequence[str]) -> str | None:
        """None: the unit spans several sections."""
        sections = {self._enclosing_section(module) for module in modules}
        if len(sections) == 1 and None not in sections:
            return sections.pop()
        is_root = not modules[0]
        if is_root or any(enclosing(name, modules) for name in self._sections):
            return None
        return STEM

    def _assign_units(self) -> None:
        dtypes = self._job.dtypes
        for unit in reversed(self._layout.units):
            owned = self._parameters_by_unit[unit.name]
            if not owned:
                continue
            if section := self._section_of_unit(unit.modules):
                self._units[section][unit.name] = UnitBytes.of(unit, owned, self._mesh, dtypes)
            else:
                self._outer_units.append(unit)
        for tower in self._graph.towers:  # never called, so never all-gathered
            self._units[STEM].pop(tower, None)

    def parameter_counts(self, sections: Mapping[str, int]) -> Iterator[tuple[LocalParameter, int]]:
        """The parameters of these sections, each with the number of identical blocks that have it."""
        for name, count in sections.items():
            yield from ((local, count) for local in self._parameters[name])
        if TAIL in sections and STEM not in sections:
            yield from ((local, 1) for local in self._parameters[STEM] if self._is_shared_by_ends(local))

    def outer_units(self, parameter_counts: Sequence[tuple[LocalParameter, int]]) -> Iterator[UnitBytes]:
        """The units that span several sections, as far as they have these parameters."""
        for unit in self._outer_units:
            owned: list[LocalParameter] = []
            for local, count in parameter_counts:
                if local.parameter.unit == unit.name:
                    owned += [local] * count
            if owned:
                yield replace(UnitBytes.of(unit, owned, self._mesh, self._job.dtypes), reshard_after_forward=False)

    def _multiplies(self, local: LocalParameter) -> float:
        parameter = local.parameter
        shape = parameter.unpacked or parameter.shape
        if len(shape) < 2:
            return 0
        if self._experts and (owner := enclosing(parameter.name, self._experts)):
            share = self._experts[owner].per_token / self._experts[owner].count
            return math.prod(shape) * share / (self._mesh.tensor if owner in self._dispatched else 1)
        return local.gathered_values

    def _work(self, name: str, parameters: Sequence[LocalParameter], dispatched: Sequence[str]) -> Work:
        styles = self._styles[name]
        scattering = {sublayer.name for sublayer in self._sublayers[name] if sublayer.scattered_by}
        reducing = {layer: style for layer, style in styles.items() if not enclosing(layer, scattering)}
        base_styles = [style for layer, style in reducing.items() if layer in self._module_names]
        # The tail gathers the last block's output, and in the backward pass the stem gathers its gradient.
        gathers_at_ends = 1 if name == TAIL and self._layout.sequence else 0
        multiplied = () if name == STEM else parameters  # an embedding is a lookup
        in_fp8 = [each for each in multiplied if parent_of(each.parameter.origin.base_name or "") in self._in_fp8]
        head_shards = self._mesh.tensor if "colwise" in styles.values() else 1
        return Work(
            multiplies=sum(map(self._multiplies, multiplied)),
            trained_multiplies=sum(self._multiplies(each) for each in multiplied if each.parameter.trainable),
            fp8_multiplies=sum(map(self._multiplies, in_fp8)),
            matrix_elements=sum(each.gathered_values for each in multiplied),
            attention_width=self._attention_widths[name] // head_shards,
            key_width=self._key_widths[name] // head_shards,
            forward_all_reduces=sum("rowwise" in style for style in base_styles),
            backward_all_reduces=sum("colwise" in style for style in base_styles),
            adapter_all_reduces=len(reducing) - len(base_styles),
            sequence_gathers=len(self._sublayers[name]) + gathers_at_ends,
            sequence_scatters=len(scattering),
            dispatched=sum(self._experts[module].per_token for module in dispatched),
        )

    def _divisors(self, name: str, dispatched: Sequence[str]) -> tuple[tuple[str, Divisors], ...]:
        mesh = self._mesh
        split = sorted({parent_of(layer) for layer, style in self._styles[name].items() if style == "colwise"})
        divisors = [(module, Divisors(mesh.tensor, mesh.tensor)) for module in split]
        divisors += [(module, Divisors(mesh.tensor / _ROUTING_IMBALANCE, mesh.expert)) for module in dispatched]
        if self._sublayers[name]:
            divisors.append((ON_SHARES, Divisors(mesh.tensor)))
        return tuple((module.removeprefix(f"{name}."), each) for module, each in divisors)

    def _padding(self, experts: Experts) -> float:
        local_experts = experts.count // (self._mesh.expert if experts.name in self._dispatched else 1)
        mean_padded_rows = (self._job.forward.expert_rows - 1) / 2
        return local_experts * mean_padded_rows / experts.per_token

    def _adapter_needs(self, name: str) -> tuple[LayerNeed, ...]:
        """Outside a block's sublayers, what is kept for a trained layer shrinks with the tokens."""
        if not self._sublayers[name]:
            return tuple(self._adapters[name])
        sublayers = {sublayer.name.removeprefix(f"{name}.") for sublayer in self._sublayers[name]}
        return tuple(
            need if enclosing(need.layer, sublayers) else need._replace(per_token=need.per_token // self._mesh.tensor)
            for need in self._adapters[name]
        )

    def _saves_attention_output(self, name: str) -> bool:
        """Whether a frozen section has an adapter on the projection after attention."""
        keeping = {f"{name}.{need.layer}" for need in self._adapters[name] if need.keeps_input}
        layers = (module for module in self._graph.modules if isinstance(module, Linear) and module.name in keeping)
        return any(layer.role == Role.ATTENTION_DENSE for layer in layers)

    def _exchanged(self, name: str, is_trained: bool) -> Exchanged:
        if not (layers := self._head_splits[name]):
            return Exchanged(head_share=1 / self._mesh.context)
        spare = outputs = 0
        for layer, split in layers:
            value_dim = layer.value_dim or layer.head_dim
            attended = split.ranks * (split.local_heads + split.local_key_heads)
            spare += (attended - split.heads - split.key_heads) * (layer.head_dim + value_dim)
            outputs += split.heads * value_dim
        return Exchanged(
            head_share=max(split.local_heads / split.heads for _, split in layers),
            heads=sum(layer.heads for layer, _ in layers),
            spare_width=spare,
            output_width=outputs if is_trained or self._saves_attention_output(name) else 0,
        )

    def section(self, name: str, kind: int | str) -> Section:
        units = self._units[name]
        parameters = [local for local in self._parameters[name] if not in_tower(local.parameter.name, self._graph)]
        if name == TAIL and self._tied_head:
            parameters.append(self._tied_head)
        dispatched = sorted(module for module in self._dispatched if self._section_of(module) == name)
        experts = next((module for module in dispatched if module in units), None)
        is_trained = _is_mostly_trained(parameters)
        return Section(
            kind=kind,
            units=tuple(size for unit, size in units.items() if unit != experts),
            experts_unit=units[experts] if experts else None,
            experts=experts.removeprefix(f"{name}.") if experts else None,
            divisors=self._divisors(name, dispatched),
            paddings=tuple(
                (module.removeprefix(f"{name}."), self._padding(self._experts[module]))
                for module in self._layout.grouped_experts
                if self._section_of(module) == name
            ),
            is_trained=is_trained,
            gradients=sum(local.gradient_bytes for local in parameters),
            lasting_gradients=sum(local.gradient_bytes for local in parameters if local.parameter.unit not in units),
            unmanaged_gradients=sum(
                local.gradient_bytes
                for local in parameters
                if local.parameter.unit is None and local is not self._tied_head
            ),
            largest_gradient=max((local.gradient_bytes for local in parameters), default=0),
            casts=sum(local.gradient_bytes for local in parameters if local.is_cast_on_use),
            adapters=self._adapter_needs(name),
            work=self._work(name, parameters, dispatched),
            exchanged=self._exchanged(name, is_trained),
        )

    def logits_width(self) -> int:
        head_style = self._styles[TAIL].get(self._graph.head or "", "")
        vocab_shards = self._mesh.tensor if head_style.startswith("colwise") else 1
        return self._graph.vocab_size // vocab_shards
