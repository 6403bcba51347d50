"""Checks a plan's invariants from the plan alone. It shares no logic with the passes, so it catches their bugs."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator
from functools import cache

from shardplan.compiler.identity import fingerprint_of
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostics
from shardplan.schemas.mesh import DENSE_VIEW, EXPERT_VIEW, FSDP_AXES, Axis, gradient_axes, view_of
from shardplan.schemas.names import enclosing, lineage, parent_of
from shardplan.schemas.optimizers import Muon
from shardplan.schemas.plan import Plan
from shardplan.schemas.plan.layout import Layout, PlannedParameter, ReplicatedUnit, Unit

RECOMPILE = "compile the spec again; change a plan through its spec"


def _mesh(plan: Plan) -> Iterator[str]:
    mesh = plan.layout.mesh
    if mesh.devices != plan.cluster.devices:
        yield "the mesh is not the size of the cluster"
    if mesh.size(*EXPERT_VIEW) != mesh.size(*DENSE_VIEW):
        yield "the dense and expert views of the mesh differ in size"


def _units(layout: Layout) -> Iterator[str]:
    if not layout.units or layout.units[-1].modules != ("",):
        yield "the root is not the last unit"
    if len({unit.kind for unit in layout.units}) > 1:
        yield "replicate and fully_shard units are mixed"
    wrapped: set[str] = set()
    for unit in layout.units:
        for module in unit.modules:
            if (earlier := enclosing(module, wrapped)) is not None:
                yield f"{module} is wrapped after {earlier or 'the root'}, which is or contains it"
        wrapped.update(unit.modules)
        if isinstance(unit, ReplicatedUnit):
            if unit.axes != (Axis.REPLICATE,):
                yield f"replicate needs a 1-D mesh of replicas, and {unit.name} has another"
        elif not unit.axes or unit.axes[-1] not in FSDP_AXES or unit.axes[:-1] not in ((), (Axis.REPLICATE,)):
            yield f"fully_shard cannot use the mesh of {unit.name}"
        if unit.gradient_divisor != 1:
            yield f"{unit.name} would scale its gradients"


def _ownership(layout: Layout) -> Iterator[str]:
    names = Counter([each.name for each in layout.parameters] + [name for tie in layout.ties for name in tie[1:]])
    yield from (f"{name} is listed more than once" for name, count in names.items() if count > 1)
    units = {unit.name: unit for unit in layout.units}
    if len(units) != len(layout.units):
        yield "two units have one name"
    unit_of = {module: unit.name for unit in layout.units for module in unit.modules}
    aliases = {tie[0]: tie for tie in layout.ties if tie}
    yield from (f"the tied weight {name} is not a parameter" for name in aliases if name not in names)

    @cache
    def units_around(module: str) -> list[str]:
        """The innermost first."""
        outer = units_around(parent_of(module)) if module else []
        return [unit_of[module], *outer] if module in unit_of else outer

    for parameter in layout.parameters:
        if parameter.unit is None:
            continue
        candidates, *of_aliases = (
            units_around(parent_of(name)) for name in aliases.get(parameter.name, [parameter.name])
        )
        innermost = next((unit for unit in candidates if all(unit in others for others in of_aliases)), None)
        if parameter.unit != innermost:
            yield f"{parameter.name} is owned by {parameter.unit}, not by the innermost unit around all of its uses"


def _placement(parameter: PlannedParameter, unit: Unit | None, layout: Layout) -> Iterator[str]:
    mesh = layout.mesh
    shape = list(parameter.shape)
    for split in parameter.splits:
        degree = mesh.size(split.axis)
        if split.dim >= len(shape):
            yield f"{parameter.name} has no dim {split.dim}"
            return
        is_padded = split.axis in FSDP_AXES and split.dim == 0
        if shape[split.dim] % degree and not is_padded:
            yield f"{split.axis} does not divide dim {split.dim} of {parameter.name}"
        shape[split.dim] //= degree
    split_axes = {split.axis for split in parameter.splits}
    reduced = mesh.active(unit.axes if unit else ())
    if split_axes.intersection(FSDP_AXES) != set(reduced).intersection(FSDP_AXES):
        yield f"{parameter.name} is not sharded as its unit is"
    if parameter.trainable:
        sources = gradient_axes(view_of(*split_axes))
        # Whether a whole weight has a partial gradient along the tensor axis depends on the model's data flow.
        summed = [axis for axis in (*reduced, *parameter.summed_over) if axis not in (Axis.TENSOR, Axis.PIPELINE)]
        if sorted(summed) != sorted(mesh.active(sources)):
            yield f"the gradient of {parameter.name} is not summed exactly once over the ranks that see other data"


def _placements(layout: Layout) -> Iterator[str]:
    """Blocks repeat, so a placement that was found sound is not checked again."""
    units = {unit.name: unit for unit in layout.units}
    sound: set[Hashable] = set()
    for parameter in layout.parameters:
        unit = units.get(parameter.unit or "")
        placement = (parameter.shape, parameter.splits, parameter.trainable, parameter.summed_over, unit and unit.axes)
        if placement not in sound:
            problems = list(_placement(parameter, unit, layout))
            yield from problems
            if not problems:
                sound.add(placement)


def _pipeline(layout: Layout) -> Iterator[str]:
    pipeline, degree = layout.pipeline, layout.mesh.pipeline
    if (pipeline is None) != (degree == 1):
        yield "there must be stages if, and only if, the mesh has a pipeline axis"
    if pipeline is None:
        return
    if len(pipeline.stages) % degree:
        yield "the ranks of the pipeline have different numbers of stages"
    blocks = Counter(block for stage in pipeline.stages for block in stage)
    yield from (f"{block} is in more than one stage" for block, count in blocks.items() if count > 1)
    around_blocks = {ancestor for block in blocks for ancestor in lineage(parent_of(block))}
    for unit in layout.units[:-1]:
        if len(pipeline.stages_using(unit.modules)) > 1 or not around_blocks.isdisjoint(unit.modules):
            yield f"{unit.name} spans several stages"
    stages = layout.stages_by_parameter()
    for parameter in layout.parameters:
        is_shared = len(stages[parameter.name]) > 1
        if is_shared and stages[parameter.name] != {0, len(pipeline.stages) - 1}:
            yield f"{parameter.name} is shared by other stages than the first and the last"
        elif parameter.trainable and is_shared != (Axis.PIPELINE in parameter.summed_over):
            yield f"the gradient of {parameter.name} is not summed exactly once over its stages"


def _norm_groups(layout: Layout) -> Iterator[str]:
    groups = {group.name: group for group in layout.norm_groups}
    elements: Counter[str] = Counter()
    for parameter in layout.parameters:
        group = groups.get(parameter.norm_group or "")
        if parameter.trainable != (group is not None):
            yield f"{parameter.name} must be in a norm group if, and only if, it is trained"
        elif group is not None:
            elements[group.name] += parameter.elements
            if sorted(group.axes) != sorted(split.axis for split in parameter.splits):
                yield f"norm group {group.name} would miscount {parameter.name}"
    yield from (f"norm group {name} has another size" for name in groups if groups[name].elements != elements[name])


def _optimizer(plan: Plan) -> Iterator[str]:
    trained = [each for each in plan.layout.parameters if each.trainable]
    grouped = (name for group in plan.parameter_groups for name in group.parameters)
    if sorted(grouped) != sorted(each.name for each in trained):
        yield "the parameter groups do not list each trained parameter exactly once"
    storage = plan.dtypes.storage
    for each in trained:
        if each.dtype != ("fp32" if each.compute_dtype == "fp32" else storage):
            yield f"{each.name} is trained but not stored in {storage}"
    if isinstance(plan.training.optimizer, Muon):
        for_muon = {name for group in plan.parameter_groups if not group.plain_adamw for name in group.parameters}
        others = (each for each in trained if each.name in for_muon and len(each.shape) not in (2, 3))
        yield from (f"{each.name} takes Muon, and is not a matrix or a stack of them" for each in others)


def _summary(plan: Plan) -> Iterator[str]:
    parameters = plan.layout.parameters
    base = (math.prod(each.unpacked or each.shape) for each in parameters if each.origin.base_name)
    if plan.summary.base_parameters != sum(base):
        yield "the summary miscounts the base parameters"
    if plan.summary.trainable_parameters != sum(each.elements for each in parameters if each.trainable):
        yield "the summary miscounts the trainable parameters"


def broken_invariants(plan: Plan) -> Diagnostics:
    layout = plan.layout
    problems = (
        *_mesh(plan),
        *_units(layout),
        *_ownership(layout),
        *_placements(layout),
        *_pipeline(layout),
        *_norm_groups(layout),
        *_optimizer(plan),
        *_summary(plan),
    )
    return tuple(codes.PLAN_INVALID.at("", problem, RECOMPILE) for problem in problems)


def verify_plan(plan: Plan) -> Diagnostics:
    """Returns no diagnostics if the plan is unchanged since it was compiled, and keeps its invariants."""
    if plan.fingerprint != fingerprint_of(plan):
        return (codes.PLAN_EDITED.at("", "the plan was changed after it was compiled", RECOMPILE),)
    return broken_invariants(plan)
