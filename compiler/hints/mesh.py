"""A whole mesh for each error that another mesh would end. Changing one degree alone would break their product."""

import math
from collections.abc import Callable, Mapping

from shardplan.compiler.devices import MAX_DEVICES
from shardplan.compiler.hints.changes import mesh_change, written
from shardplan.compiler.job import Job
from shardplan.compiler.parallel.mesh import divisors
from shardplan.compiler.results import Checked, errors_of
from shardplan.compiler.search.fitting import fit_of
from shardplan.compiler.search.space import with_parallel
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic, Diagnostics
from shardplan.schemas.mesh import Axis, Parallel
from shardplan.schemas.spec import Spec

Check = Callable[[Spec], Checked[Job]]
"""Runs the passes that come before the search."""


def _is_about_mesh(error: Diagnostic) -> bool:
    is_about_styles = error.code == codes.STYLE_MISMATCH.slug and error.path == "sharding.tensor"
    return error.path.startswith("parallel") or error.code == codes.ADAPTER_LAYOUT.slug or is_about_styles


def _divisors_up_to(most: int, number: int) -> list[int]:
    """The largest comes first."""
    return [divisor for divisor in reversed(divisors(number)) if divisor <= most]


def _nearest_legal(spec: Spec, check: Check) -> Parallel:
    """Lowers each degree as little as it must. `shard` takes the devices that are left, which is always legal."""
    asked, devices = spec.degrees, spec.cluster.devices

    def mesh(kept: Mapping[str, int]) -> Parallel:
        data_ranks = devices // Parallel(**kept).devices
        replicate = math.gcd(asked.replicate, data_ranks)
        return Parallel(replicate=replicate, shard=data_ranks // replicate, **kept)

    def is_legal(kept: Mapping[str, int]) -> bool:
        return not any(map(_is_about_mesh, errors_of(check(with_parallel(spec, mesh(kept))))))

    kept: dict[str, int] = {}
    for axis in (Axis.TENSOR, Axis.CONTEXT, Axis.PIPELINE, Axis.EXPERT):
        ranks = mesh(kept).expert_span if axis == Axis.EXPERT else mesh(kept).data_ranks
        *degrees, _ = _divisors_up_to(asked.size(axis), ranks)
        kept[axis] = next((degree for degree in degrees if is_legal({**kept, axis: degree})), 1)
    return mesh(kept)


def _suggested_mesh(spec: Spec, check: Check) -> Parallel:
    """The nearest legal mesh, unless it would not fit in memory and another would."""

    def resolve(changed: Spec) -> Job | None:
        return check(changed).value_or(None)

    nearest = _nearest_legal(spec, check)
    if fit_of(with_parallel(spec, nearest), resolve):
        return nearest
    fastest = fit_of(with_parallel(spec, "auto"), resolve)
    return fastest.parallel if fastest else nearest


def with_mesh_hints(errors: Diagnostics, spec: Spec, check: Check) -> Diagnostics:
    if spec.cluster.devices > MAX_DEVICES or not any(map(_is_about_mesh, errors)):
        return errors
    example = f"For example, set {written(mesh_change(_suggested_mesh(spec, check)))}"
    return tuple(
        error.reworded(error.message, f"{error.hint}. {example}") if _is_about_mesh(error) else error
        for error in errors
    )
