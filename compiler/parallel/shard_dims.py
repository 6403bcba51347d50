"""The dim along which FSDP shards each parameter."""

from collections.abc import Iterator, Mapping, Sequence

from returns.result import Failure, Success

from shardplan.compiler.parallel.patterns import Names
from shardplan.compiler.results import Checked
from shardplan.compiler.wording import either
from shardplan.schemas import codes
from shardplan.schemas.arithmetic import ceil_div
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.graph import ModelGraph
from shardplan.schemas.names import generalize
from shardplan.schemas.plan.layout import Layout
from shardplan.schemas.spec.sharding import Sharding

# Any other dim costs a copy at each gather, which is worse than a little padding.
_TOLERATED_PADDING = 1.05


def choose_shard_dim(shape: Sequence[int], degree: int) -> int:
    """Dim 0 unless it needs much padding, and then the first dim that divides evenly. FSDP2 can pad only dim 0."""
    padded_size = ceil_div(shape[0], degree) * degree
    if padded_size <= shape[0] * _TOLERATED_PADDING:
        return 0
    return next((dim for dim, size in enumerate(shape) if size % degree == 0), 0)


def resolve_shard_dims(sharding: Sharding, graph: ModelGraph) -> Checked[Mapping[str, int]]:
    """The spec's overrides, by base parameter."""
    if not sharding.dims:
        return Success({})
    ndims = {parameter.name: len(parameter.shape) for parameter in graph.parameters}
    names = Names(ndims)
    errors: list[Diagnostic] = []
    for rule in sharding.dims:
        path = f"sharding.dims.{rule.pattern}"
        errors += names.unmatched(path, rule.pattern, "parameter")
        matched = names.matching(rule.pattern)
        fewest_dims = min((ndims[name] for name in matched), default=0)
        legal = [str(dim) for dim in range(fewest_dims)]
        if matched and rule.value not in legal:
            hint = f"use {either(legal)}" if legal else "remove the rule"
            errors.append(codes.INVALID_VALUE.at(path, f"{rule.pattern} has no dim {rule.value}", hint))
    if errors:
        return Failure(tuple(errors))
    return Success({name: int(dim) for name, dim in names.assign(sharding.dims).items()})


def uneven_shards(layout: Layout) -> Iterator[Diagnostic]:
    reported = set()
    for parameter in layout.parameters:
        shape = list(parameter.shape)
        for split in parameter.splits:
            degree = layout.mesh.size(split.axis)
            pattern = generalize(parameter.name)
            if split.dim and shape[split.dim] % degree and pattern not in reported:
                reported.add(pattern)
                legal = [dim for dim, size in enumerate(shape) if dim == 0 or size % degree == 0]
                message = f"FSDP cannot shard dim {split.dim} of {pattern}, of size {shape[split.dim]}, {degree} ways"
                yield codes.UNEVEN_SHARD.at("sharding.dims", message, f"the dim may be {either(legal)}")
            shape[split.dim] //= degree
