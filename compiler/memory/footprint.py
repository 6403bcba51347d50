"""A layout as a row of stages: what comes before the blocks, each block, and what comes after them."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from shardplan.compiler.job import Job
from shardplan.compiler.memory.adapters import Need, adapter_needs
from shardplan.compiler.memory.sizes import LocalParameter, UnitBytes
from shardplan.compiler.network import called_blocks, in_tower, is_called
from shardplan.schemas.graph.modules import Attention, Experts
from shardplan.schemas.mesh import Axis, Mesh
from shardplan.schemas.names import enclosing, parent_of
from shardplan.schemas.optimizers import state_bytes
from shardplan.schemas.plan.adapters import ResolvedMlpHead
from shardplan.schemas.plan.layout import Layout

STEM, TAIL = "<stem>", "<tail>"
# Routing is never quite even, so the fullest rank's experts get more than their share of the tokens.
_FULLEST_SHARE = 1 + 1 / 16


@dataclass(frozen=True)
class Work:
    """For one token on one rank."""

    multiplies: float
    trained_multiplies: float
    matrix_elements: int
    """All that the rank holds once gathered, whether or not this token meets them."""
    attention_width: int
    tensor_sums: int
    """How often the forward pass adds up a hidden state over the tensor axis."""
    gradient_sums: int
    """How often the backward pass does: once for each layer whose outputs are cut."""
    adapter_sums: int
    """Sums of next to nothing, which cost only their calls."""
    dispatched: int
    """Copies that are sent to experts."""


@dataclass(frozen=True)
class Stage:
    kind: int | str
    """The index of a block's trace, or STEM or TAIL."""
    units: tuple[UnitBytes, ...]
    """Those that lie inside it, outermost first."""
    experts_unit: UnitBytes | None
    experts: str | None
    """The part that is that unit."""
    divisors: tuple[tuple[str, float, int], ...]
    """For each part that the mesh cuts, what divides its activations and its weight gradients."""
    paddings: tuple[tuple[str, float], ...]
    """For each experts module, how many tokens' worth of rows its padding adds."""
    is_trained: bool
    """Most of its base weights get gradients."""
    gradients: int
    lasting_gradients: int
    """Those of them that belong to a unit around the stage, or to none."""
    casts: int
    """Copies in the compute dtype of trained weights that no unit manages."""
    adapters: tuple[Need, ...]
    work: Work
    has_backward: bool = True
    ends_backward: bool = False


@dataclass(frozen=True)
class State:
    parameters: int
    gradients: int
    optimizer: int


@dataclass(frozen=True)
class Footprint:
    mesh: Mesh
    stages: tuple[Stage, ...]
    around: tuple[UnitBytes, ...]
    """Units that stay gathered through several stages, such as the root or a tied head."""
    held: tuple[tuple[LocalParameter, int], ...]
    """Each parameter, and how many it stands for."""
    on_device: State
    offloaded: State
    logits_width: int

    @cached_property
    def counted(self) -> list[tuple[Stage, int]]:
        return list(Counter(self.stages).items())

    @cached_property
    def units(self) -> list[tuple[UnitBytes, int]]:
        inside = ((unit, count) for stage, count in self.counted for unit in (*stage.units, stage.experts_unit))
        return [*((unit, 1) for unit in self.around), *((unit, count) for unit, count in inside if unit)]


def _state(held: Sequence[tuple[LocalParameter, int]], job: Job) -> State:
    trained = [(each, count) for each, count in held if each.parameter.trainable]
    trained_tensors = sum(count for _, count in trained)
    trained_elements = sum(each.stored * count for each, count in trained)
    return State(
        parameters=sum(each.stored_bytes * count for each, count in held),
        gradients=sum(each.stored_bytes * count for each, count in trained),
        optimizer=state_bytes(job.training.optimizer, job.dtypes.storage, trained_tensors, trained_elements),
    )


class _Sorter:
    """Sorts a layout's parameters, units and styles into stages."""

    def __init__(self, job: Job, layout: Layout, blocks: Mapping[str, int]) -> None:
        """`blocks` says how many each one stands for."""
        graph = self._graph = job.placing.graph
        self._mesh, self._dispatched = layout.mesh, set(layout.dispatched_experts)
        self._grouped, self._row_multiple = layout.grouped_experts, job.forward.expert_rows
        ends = {graph.embedding: STEM, graph.final_norm: TAIL, graph.head: TAIL}
        scores = (each for each in job.placing.network.adapters if isinstance(each, ResolvedMlpHead))
        ends |= {name: TAIL for head in scores for name in head.weights}
        self._stage_of = {block: block for block in blocks} | {name: end for name, end in ends.items() if name}
        self._experts = {module.name: module for module in graph.modules if isinstance(module, Experts)}
        self._modules = {module.name for module in graph.modules}
        self._adapters = adapter_needs(job, layout, self.stage_of)
        self.held: dict[str, list[LocalParameter]] = defaultdict(list)
        owned: dict[str | None, list[LocalParameter]] = defaultdict(list)
        # An embedding that is cut by token still makes a gradient for all of them. A tied head's then cuts it again.
        self._by_token = {each.name for each in layout.tensor_styles if each.style == "embedding_rowwise"}
        tied = {tie[0] for tie in layout.ties}
        for parameter in layout.parameters:
            each = LocalParameter.of(
                parameter, layout.mesh, parent_of(parameter.name) in self._by_token and parameter.name not in tied
            )
            self.held[self.stage_of(each.parameter.name)].append(each)
            owned[each.parameter.unit].append(each)
        self._head = next((each for each in self.held[STEM] if self._is_tied_to_head(each, layout)), None)
        self._units: dict[str, dict[str, UnitBytes]] = defaultdict(dict)
        self.around: list[UnitBytes] = []
        for unit in reversed([each for each in layout.units if owned[each.name]]):
            places = {self._stage_of.get(enclosing(name, self._stage_of) or "") for name in unit.modules}
            size = UnitBytes.of(unit, owned[unit.name], layout.mesh, job.dtypes)
            if len(places) == 1 and (place := places.pop()):
                self._units[place][unit.name] = size
            elif unit.modules[0] and not any(enclosing(name, unit.modules) for name in self._stage_of):
                self._units[STEM][unit.name] = size
            else:
                every = [e for e in owned[unit.name] for _ in range(blocks.get(self.stage_of(e.parameter.name), 1))]
                self.around.append(
                    replace(UnitBytes.of(unit, every, layout.mesh, job.dtypes), frees_after_forward=False)
                )
        for tower in graph.towers:  # never gathered
            self._units[STEM].pop(tower, None)
        self._styles: dict[str, dict[str, str]] = defaultdict(dict)
        for styled in layout.tensor_styles:
            self._styles[self.stage_of(styled.name)][styled.name.partition(".base_layer")[0]] = styled.style
        self._attention: Counter[str] = Counter()
        for module in (each for each in graph.modules if isinstance(each, Attention) and is_called(each.name, graph)):
            self._attention[self.stage_of(module.name)] += module.heads * module.head_dim

    def _is_tied_to_head(self, held: LocalParameter, layout: Layout) -> bool:
        names = next((tie for tie in layout.ties if tie[0] == held.parameter.name), ())
        return any(self.stage_of(name) == TAIL for name in names)

    def stage_of(self, name: str) -> str:
        return self._stage_of.get(enclosing(name, self._stage_of) or "", STEM)

    def _multiplies(self, held: LocalParameter) -> float:
        parameter = held.parameter
        if len(parameter.shape) < 2:
            return math.prod(parameter.unpacked or (0,))
        if self._experts and (owner := enclosing(parameter.name, self._experts)):
            share = self._experts[owner].per_token / self._experts[owner].count
            return parameter.elements * share / (self._mesh.tensor if owner in self._dispatched else 1)
        return held.used

    def _work(self, name: str, held: Sequence[LocalParameter]) -> Work:
        styles, multiplied = self._styles[name], () if name == STEM else held
        is_cut = "colwise" in styles.values()
        of_base = [style for layer, style in styles.items() if layer in self._modules]
        return Work(
            multiplies=sum(map(self._multiplies, multiplied)),
            trained_multiplies=sum(self._multiplies(each) for each in multiplied if each.parameter.trainable),
            matrix_elements=sum(math.prod(each.parameter.unpacked or (each.used,)) for each in multiplied),
            attention_width=self._attention[name] // (self._mesh.tensor if is_cut else 1),
            tensor_sums=sum("rowwise" in style for style in of_base),
            gradient_sums=sum("colwise" in style for style in of_base),
            adapter_sums=len(styles) - len(of_base),
            dispatched=sum(self._experts[each].per_token for each in self._dispatched if self.stage_of(each) == name),
        )

    def _padding(self, experts: Experts) -> float:
        held = experts.count // (self._mesh.expert if experts.name in self._dispatched else 1)
        return held * (self._row_multiple - 1) / 2 / experts.per_token

    def stage(self, name: str, kind: int | str) -> Stage:
        mesh, units = self._mesh, self._units[name]
        held = [each for each in self.held[name] if not in_tower(each.parameter.name, self._graph)]
        held += [self._head] if self._head and name == TAIL else []
        base = [each for each in held if each.parameter.origin.base_name]
        experts = sorted(each for each in self._dispatched if self.stage_of(each) == name)
        cut = sorted({parent_of(layer) for layer, style in self._styles[name].items() if style == "colwise"})
        divisors: list[tuple[str, float, int]] = [(part, mesh.tensor, mesh.tensor) for part in cut]
        divisors += [(part, mesh.tensor / _FULLEST_SHARE, mesh.expert) for part in experts]
        experts_unit = next((each for each in experts if each in units), None)
        uncut = self._head if name == STEM and self._by_token else None
        return Stage(
            kind=kind,
            units=tuple(size for unit, size in units.items() if unit != experts_unit),
            experts_unit=units[experts_unit] if experts_unit else None,
            divisors=tuple((part.removeprefix(f"{name}."), tokens, weights) for part, tokens, weights in divisors),
            paddings=tuple(
                (part.removeprefix(f"{name}."), self._padding(self._experts[part]))
                for part in self._grouped
                if self.stage_of(part) == name
            ),
            experts=experts_unit and experts_unit.removeprefix(f"{name}."),
            is_trained=2 * sum(each.used for each in base if each.parameter.trainable) > sum(e.used for e in base),
            gradients=sum(each.gradient_bytes * (1 + mesh.tensor * (each is uncut)) for each in held),
            lasting_gradients=sum(each.gradient_bytes for each in held if each.parameter.unit not in units),
            casts=sum(each.gradient_bytes for each in held if each.is_cast_on_use),
            adapters=tuple(self._adapters[name]),
            work=self._work(name, held),
        )

    def logits_width(self) -> int:
        is_cut = self._styles[TAIL].get(self._graph.head or "", "").startswith("colwise")
        return self._graph.vocab_size // (self._mesh.size(Axis.TENSOR) if is_cut else 1)


def footprint_of(job: Job, layout: Layout, representatives: Mapping[str, str] | None = None) -> Footprint:
    """With `representatives`, the layout holds only one block of each kind, which stands for the others."""
    graph = job.placing.graph
    representatives = representatives or {block: block for block in called_blocks(graph)}
    copies = Counter(representatives.values())
    kinds = dict(zip(graph.blocks, graph.activations.kinds, strict=True)) if graph.activations else {}
    sorter = _Sorter(job, layout, copies)
    blocks = {block: sorter.stage(block, kinds.get(block, 0)) for block in copies}
    stages = [sorter.stage(STEM, STEM), *(blocks[each] for each in representatives.values()), sorter.stage(TAIL, TAIL)]
    # The backward pass ends at the first stage that trains anything.
    first = next((index for index, stage in enumerate(stages) if stage.gradients), 0)
    stages[:first] = [replace(stage, has_backward=False) for stage in stages[:first]]
    stages[first] = replace(stages[first], ends_backward=True)
    held = tuple((each, copies.get(name, 1)) for name, its in sorter.held.items() for each in its)
    has_host_apart = layout.cpu_offload and job.cluster.device_type != "cpu"
    is_offloaded = [has_host_apart and each.parameter.unit is not None for each, _ in held]
    return Footprint(
        mesh=layout.mesh,
        stages=tuple(stages),
        around=tuple(sorter.around),
        held=held,
        on_device=_state([each for each, away in zip(held, is_offloaded, strict=True) if not away], job),
        offloaded=_state([each for each, away in zip(held, is_offloaded, strict=True) if away], job),
        logits_width=sorter.logits_width(),
    )
