"""What a layout puts on one rank, whatever the micro-batch: its sections, FSDP units, and model and optimizer state."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

from shardplan.compiler.job import Job
from shardplan.compiler.memory.optimizer_step import OptimizerStep, optimizer_step
from shardplan.compiler.memory.section_builder import SectionBuilder
from shardplan.compiler.memory.sections import STEM, TAIL, Section
from shardplan.compiler.memory.sizes import LocalParameter, UnitBytes
from shardplan.compiler.network import called_blocks
from shardplan.compiler.passes.kernels import choose_backend
from shardplan.compiler.passes.optimizer import update_rules
from shardplan.schemas.mesh import Mesh
from shardplan.schemas.optimizers import Optimizer, state_bytes
from shardplan.schemas.plan.layout import Layout


@dataclass(frozen=True)
class StateBytes:
    parameters: int
    gradients: int
    optimizer: int


@dataclass(frozen=True, eq=False)
class Footprint:
    """Of the whole model, or of some of a pipeline's stages."""

    mesh: Mesh
    sections: tuple[Section, ...]
    outer_units: tuple[UnitBytes, ...]
    """Units that stay all-gathered through several sections, such as the root or a tied head."""
    parameter_counts: tuple[tuple[LocalParameter, int], ...]
    """Each parameter, with the number of identical blocks that have it."""
    on_device: StateBytes
    offloaded: StateBytes
    optimizer_step: OptimizerStep
    logits_width: int
    prefetches_experts: bool

    @cached_property
    def blocks(self) -> int:
        return sum(count for section, count in self.section_counts if section.is_block)

    @cached_property
    def section_counts(self) -> list[tuple[Section, int]]:
        return list(Counter(self.sections).items())

    @cached_property
    def unit_counts(self) -> list[tuple[UnitBytes, int]]:
        outer = [(unit, 1) for unit in self.outer_units]
        inner = [(unit, count) for section, count in self.section_counts for unit in section.all_units]
        return outer + inner


def _state(parameter_counts: Sequence[tuple[LocalParameter, int]], rules: Mapping[str, Optimizer]) -> StateBytes:
    trained = [(local, count) for local, count in parameter_counts if local.parameter.trainable]
    return StateBytes(
        parameters=sum(local.stored_bytes * count for local, count in parameter_counts),
        gradients=sum(local.stored_bytes * count for local, count in trained),
        optimizer=sum(
            state_bytes(rules[local.parameter.name], local.parameter.dtype, local.stored) * count
            for local, count in trained
        ),
    )


def _with_end_of_backward(sections: Sequence[Section]) -> tuple[Section, ...]:
    """The backward pass ends at the first section that trains anything."""
    first = next((index for index, section in enumerate(sections) if section.gradients), 0)
    frozen = [replace(section, has_backward=False) for section in sections[:first]]
    return (*frozen, replace(sections[first], ends_backward=True), *sections[first + 1 :])


class Footprints:
    """Those of one layout. Sections are numbered from the stem, which is 0, to the tail."""

    def __init__(self, job: Job, layout: Layout, representatives: Mapping[str, str] | None = None) -> None:
        """If the layout has only one block of each kind, `representatives` maps every block to the one that it has."""
        graph = job.placing.graph
        blocks = tuple(representatives.values()) if representatives else called_blocks(graph)
        kinds = dict(zip(graph.blocks, graph.activations.kinds, strict=True)) if graph.activations else {}
        self._job, self._layout = job, layout
        self._builder = builder = SectionBuilder(job, layout, blocks)
        self._rules = update_rules(job.training.optimizer, job.placing.network, graph)
        self._names = (STEM, *blocks, TAIL)
        distinct = {block: builder.section(block, kinds.get(block, 0)) for block in dict.fromkeys(blocks)}
        sections = [builder.section(STEM, STEM), *map(distinct.__getitem__, blocks), builder.section(TAIL, TAIL)]
        self.sections = _with_end_of_backward(sections)
        self._built: dict[Hashable, Footprint] = {}

    def of(self, *stages: range) -> Footprint:
        """Of a rank that has these runs of sections. Ranks with the same kinds of section get the same object."""
        key = tuple((self._names[each.start : each.stop], self.sections[each.start : each.stop]) for each in stages)
        if (footprint := self._built.get(key)) is None:
            footprint = self._built[key] = self._footprint(stages)
        return footprint

    @cached_property
    def whole(self) -> Footprint:
        return self._footprint([range(len(self.sections))])

    @cached_property
    def alone(self) -> list[Footprint]:
        """Of each section by itself."""
        return [self.of(range(place, place + 1)) for place in range(len(self.sections))]

    def _footprint(self, stages: Sequence[range]) -> Footprint:
        job, builder, mesh = self._job, self._builder, self._layout.mesh
        by_stage = [tuple(builder.parameter_counts(Counter(self._names[each.start : each.stop]))) for each in stages]
        parameter_counts = tuple(chain.from_iterable(by_stage))
        offloads = self._layout.cpu_offload and job.cluster.device_type != "cpu"
        on_device: list[tuple[LocalParameter, int]] = []
        offloaded: list[tuple[LocalParameter, int]] = []
        for local, count in parameter_counts:
            if offloads and local.parameter.unit is not None:
                offloaded.append((local, count))
            else:
                on_device.append((local, count))
        return Footprint(
            mesh=mesh,
            sections=tuple(chain.from_iterable(self.sections[each.start : each.stop] for each in stages)),
            outer_units=tuple(chain.from_iterable(map(builder.outer_units, by_stage))),
            parameter_counts=parameter_counts,
            on_device=_state(on_device, self._rules),
            offloaded=_state(offloaded, self._rules),
            optimizer_step=optimizer_step(parameter_counts, self._rules, job, mesh),
            logits_width=builder.logits_width(),
            prefetches_experts=choose_backend(job.cluster).prefetches_experts,
        )
