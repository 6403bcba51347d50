"""The verifier finds each kind of damage to a plan."""

from hypothesis import strategies as st

from shardplan import verify_plan
from shardplan.compiler.identity import sealed
from shardplan.schemas.mesh import Axis
from tests.compiler.job_strategies import jobs
from tests.compiler.short_runs import for_all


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
        yield with_parameter(dtype="bf16" if parameter.dtype == "fp32" else "fp32")
        yield with_parameter(summed_over=(*parameter.summed_over, Axis.REPLICATE))
    if parameter.trainable and parameter.splits:
        yield with_parameter(splits=parameter.splits[:-1])


@for_all(30, job=jobs(), data=st.data())
def test_the_verifier_rejects_corrupted_plans(job, data):
    plan = job.plan
    parameter = data.draw(st.sampled_from(plan.layout.parameters))
    for changes in _corruptions(plan.layout, parameter):
        corrupted = _changed(plan, layout=_changed(plan.layout, **changes))
        assert [found.code for found in verify_plan(corrupted)] == ["plan-edited"]
        assert {found.code for found in verify_plan(sealed(corrupted))} == {"plan-invalid"}, changes
