import itertools
import json
from collections import Counter
from pathlib import Path

from hypothesis import assume, given, settings
from hypothesis import strategies as st
from returns.result import Failure

from shardplan import compile_plan, verify_plan
from shardplan.compiler.identity import sealed
from shardplan.files.formats import parse_plan, to_json
from shardplan.schemas.mesh import Axis
from shardplan.schemas.names import lineage
from tests.compiler.graphs import jobs


@st.composite
def plans(draw, with_lock=False):
    spec, lock = draw(jobs())
    plan = compile_plan(spec, lock).value_or(None)
    assume(plan is not None)
    return (plan, lock) if with_lock else plan


def is_inside(name, module):
    return module in lineage(name)


@settings(max_examples=500)
@given(jobs(mistakes=True) | jobs())
def test_compile_never_raises_and_is_deterministic_and_verified(job):
    result = compile_plan(*job)
    assert result == compile_plan(*job)
    if isinstance(result, Failure):
        assert any(found.severity == "error" for found in result.failure())
        assert all(found.path and found.message and found.hint for found in result.failure())
    else:
        assert verify_plan(result.unwrap()) == ()


@given(plans())
def test_a_plan_survives_json(plan):
    again = parse_plan(Path("plan.json"), json.loads(to_json(plan)))
    assert again == plan
    assert to_json(again) == to_json(plan)


@given(plans(with_lock=True))
def test_every_parameter_has_one_owner_and_ties_share_it(job):
    plan, lock = job
    layout = plan.layout
    origins = Counter(each.origin.base_name for each in layout.parameters if each.origin.base_name)
    assert origins == Counter(parameter.name for parameter in lock.graph.parameters)
    assert len(layout.ties) == sum(bool(parameter.aliases) for parameter in lock.graph.parameters)
    ties = {tie[0]: tie for tie in layout.ties}
    for parameter in layout.parameters:
        if parameter.unit is None:
            assert not any(split.axis in (Axis.SHARD, Axis.EXPERT_SHARD) for split in parameter.splits)
            continue
        (owner,) = (unit for unit in layout.units if unit.name == parameter.unit)
        for name in ties.get(parameter.name, [parameter.name]):
            assert any(is_inside(name, module) for module in owner.modules)


@given(plans())
def test_children_precede_parents(plan):
    units = plan.layout.units
    assert units[-1].modules == ("",)
    for earlier, later in itertools.combinations(units, 2):
        assert not any(is_inside(inner, outer) for outer in earlier.modules for inner in later.modules)


def elements_held(parameter, mesh, rank):
    return itertools.product(*parameter.box(mesh, mesh.coordinates(rank)))


@settings(max_examples=60)
@given(plans())
def test_shards_tile_each_parameter_and_norm_groups_count_each_element_once(plan):
    mesh = plan.layout.mesh
    groups = {group.name: group for group in plan.layout.norm_groups}
    for parameter in {(each.shape, each.splits, each.norm_group): each for each in plan.layout.parameters}.values():
        everything = list(itertools.product(*map(range, parameter.shape)))
        held = Counter(element for rank in range(mesh.devices) for element in elements_held(parameter, mesh, rank))
        copies = mesh.devices // mesh.size(*(split.axis for split in parameter.splits))
        assert held == Counter(everything * copies)
        if parameter.trainable:
            group = groups[parameter.norm_group]
            view = (Axis.EXPERT_SHARD, Axis.EXPERT) if group.kind == "expert" else (Axis.SHARD, Axis.TENSOR)
            fixed = [axis for axis in (Axis.REPLICATE, *view) if axis not in group.axes]
            one_reduction = [
                rank for rank in range(mesh.devices) if not any(mesh.coordinates(rank)[axis] for axis in fixed)
            ]
            counted = [element for rank in one_reduction for element in elements_held(parameter, mesh, rank)]
            assert sorted(counted) == everything


@given(plans(with_lock=True))
def test_an_accepted_layout_divides_everything_it_splits(job):
    plan, lock = job
    mesh = plan.layout.mesh
    assert mesh.shard * mesh.tensor % mesh.expert == 0
    for module in lock.graph.modules:
        if module.kind == "attention":
            assert module.heads % mesh.tensor == module.kv_heads % mesh.tensor == 0
        if module.kind == "experts":
            assert module.count % mesh.expert == 0
    for parameter in plan.layout.parameters:
        for split in parameter.splits:
            if split.dim or split.axis in (Axis.TENSOR, Axis.EXPERT):
                assert parameter.shape[split.dim] % mesh.size(split.axis) == 0


def _changed(record, **changes):
    return record.model_copy(update=changes)


def _corruptions(layout, parameter):
    def with_parameter(**changes):
        return {
            "parameters": tuple(_changed(each, **changes) if each is parameter else each for each in layout.parameters)
        }

    units = layout.units
    yield {"units": units[:-1]}
    yield {"units": (*units, units[-1])}
    yield {"units": (*units[:-1], _changed(units[-1], gradient_divisor=2.0))}
    yield {"units": (*units[:-1], _changed(units[-1], axes=(Axis.REPLICATE, Axis.TENSOR)))}
    yield {"mesh": _changed(layout.mesh, shard=layout.mesh.shard + 1)}
    yield {"parameters": (*layout.parameters, parameter)}
    yield {"parameters": tuple(each for each in layout.parameters if each is not parameter)}
    yield {"norm_groups": layout.norm_groups[1:]}
    yield with_parameter(trainable=not parameter.trainable)
    yield with_parameter(unit="elsewhere")
    if len(units) > 1:
        yield {"units": units[::-1]}
    if parameter.unit:
        yield from (with_parameter(unit=unit.name) for unit in units if unit.name != parameter.unit)
    if parameter.trainable:
        yield with_parameter(dtype="bf16")
        yield with_parameter(summed_over=(*parameter.summed_over, Axis.REPLICATE))
    if parameter.trainable and parameter.splits:
        yield with_parameter(splits=parameter.splits[:-1])


@settings(max_examples=60)
@given(plans(), st.data())
def test_the_verifier_rejects_corrupted_plans(plan, data):
    parameter = data.draw(st.sampled_from(plan.layout.parameters))
    for changes in _corruptions(plan.layout, parameter):
        corrupted = _changed(plan, layout=_changed(plan.layout, **changes))
        assert [found.code for found in verify_plan(corrupted)] == ["plan-edited"]
        assert {found.code for found in verify_plan(sealed(corrupted))} == {"plan-invalid"}, changes
