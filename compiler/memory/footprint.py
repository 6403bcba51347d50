"""What a layout puts on one rank, whatever the micro-batch: its sections, FSDP units, and model and optimizer state."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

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


@dataclass(frozen=True)
class Footprint:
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

    @property
    def blocks(self) -> int:
        return len(self.sections) - 2  # all but the stem and the tail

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


def footprint_of(job: Job, layout: Layout, representatives: Mapping[str, str] | None = None) -> Footprint:
    """If the layout has only one block of each kind, `representatives` maps every block to the one that it has."""
    graph = job.placing.graph
    representatives = representatives or {block: block for block in called_blocks(graph)}
    copies = Counter(representatives.values())
    kinds = dict(zip(graph.blocks, graph.activations.kinds, strict=True)) if graph.activations else {}
    builder = SectionBuilder(job, layout, copies)
    distinct_blocks = {block: builder.section(block, kinds.get(block, 0)) for block in copies}
    blocks = [distinct_blocks[block] for block in representatives.values()]
    sections = [builder.section(STEM, STEM), *blocks, builder.section(TAIL, TAIL)]

    parameter_counts = tuple(
        (local, copies.get(section, 1)) for section, parameters in builder.parameters.items() for local in parameters
    )
    offloads = layout.cpu_offload and job.cluster.device_type != "cpu"
    on_device: list[tuple[LocalParameter, int]] = []
    offloaded: list[tuple[LocalParameter, int]] = []
    for local, count in parameter_counts:
        if offloads and local.parameter.unit is not None:
            offloaded.append((local, count))
        else:
            on_device.append((local, count))
    rules = update_rules(job.training.optimizer, job.placing.network, graph)
    return Footprint(
        mesh=layout.mesh,
        sections=_with_end_of_backward(sections),
        outer_units=tuple(builder.outer_units),
        parameter_counts=parameter_counts,
        on_device=_state(on_device, rules),
        offloaded=_state(offloaded, rules),
        optimizer_step=optimizer_step(parameter_counts, rules, job, layout.mesh),
        logits_width=builder.logits_width(),
        prefetches_experts=choose_backend(job.cluster).prefetches_experts,
    )
