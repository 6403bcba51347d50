"""What holds of the units and placements of every plan."""

import itertools
from collections import Counter

from shardplan.schemas.mesh import EXPERT_VIEW, FSDP_AXES, Axis, view_of
from shardplan.schemas.names import lineage
from tests.compiler.job_strategies import for_every_job


def is_inside(name, module):
    return module in lineage(name)


@for_every_job
def test_every_parameter_has_one_owner_and_ties_share_it(job):
    plan, lock = job.plan, job.lock
    layout = plan.layout
    origins = Counter(each.origin.base_name for each in layout.parameters if each.origin.base_name)
    assert origins == Counter(parameter.name for parameter in lock.graph.parameters)
    tied_in_base = sum(bool(parameter.aliases) for parameter in lock.graph.parameters)
    assert len(layout.ties) == tied_in_base + sum(len(adapter.ties) for adapter in plan.adapters)
    ties = {tie[0]: tie for tie in layout.ties}
    for parameter in layout.parameters:
        if parameter.unit is None:
            assert not any(split.axis in FSDP_AXES for split in parameter.splits)
            continue
        (owner,) = (unit for unit in layout.units if unit.name == parameter.unit)
        for name in ties.get(parameter.name, [parameter.name]):
            assert any(is_inside(name, module) for module in owner.modules)


@for_every_job
def test_children_precede_parents(job):
    units = job.plan.layout.units
    assert units[-1].modules == ("",)
    for earlier, later in itertools.combinations(units, 2):
        assert not any(is_inside(inner, outer) for outer in earlier.modules for inner in later.modules)


def elements_held(parameter, mesh, rank):
    return itertools.product(*parameter.box(mesh, mesh.coordinates(rank)))


@for_every_job
def test_shards_tile_each_parameter_and_norm_groups_count_each_element_once(job):
    plan = job.plan
    mesh = plan.layout.mesh
    groups = {group.name: group for group in plan.layout.norm_groups}
    for parameter in {(each.shape, each.splits, each.norm_group): each for each in plan.layout.parameters}.values():
        everything = list(itertools.product(*map(range, parameter.shape)))
        held = Counter(element for rank in range(mesh.devices) for element in elements_held(parameter, mesh, rank))
        copies = mesh.devices // mesh.size(*(split.axis for split in parameter.splits))
        assert held == Counter(everything * copies)
        if parameter.trainable:
            group = groups[parameter.norm_group]
            view = EXPERT_VIEW if group.kind == "expert" else view_of(*group.axes)
            fixed = [axis for axis in view if axis not in group.axes]
            one_reduction = [
                rank for rank in range(mesh.devices) if not any(mesh.coordinates(rank)[axis] for axis in fixed)
            ]
            counted = [element for rank in one_reduction for element in elements_held(parameter, mesh, rank)]
            assert sorted(counted) == everything


@for_every_job
def test_an_accepted_layout_divides_everything_it_splits(job):
    plan, lock = job.plan, job.lock
    mesh = plan.layout.mesh
    assert mesh.shard * mesh.context * mesh.tensor % mesh.expert == 0
    for module in lock.graph.modules:
        if module.kind == "attention":
            assert module.heads % mesh.tensor == module.kv_heads % mesh.tensor == 0
        if module.kind == "experts":
            assert module.count % mesh.expert == 0
    for parameter in plan.layout.parameters:
        for split in parameter.splits:
            if split.dim or split.axis in (Axis.TENSOR, Axis.EXPERT):
                assert parameter.shape[split.dim] % mesh.size(split.axis) == 0
