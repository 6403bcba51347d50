"""The dim along which FSDP cuts each parameter."""

from collections.abc import Iterator, Mapping, Sequence

from returns.result import Success

from shardplan.compiler.parallel.patterns import Names
from shardplan.compiler.results import Checked, unless
from shardplan.compiler.wording import either
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.graph import ModelGraph
from shardplan.schemas.names import generalize
from shardplan.schemas.plan.layout import Layout
from shardplan.schemas.spec.sharding import Sharding

# Any other dim costs a copy at each gather, which is worse than a little padding.
_TOLERATED_PADDING = 1.05


def choose_shard_dim(shape: Sequence[int], degree: int) -> int:
    """Dim 0 is the only one that FSDP2 can pad."""
    if -(-shape[0] // degree) * degree <= shape[0] * _TOLERATED_PADDING:
        return 0
    return next((dim for dim, size in enumerate(shape) if size % degree == 0), 0)


def resolve_shard_dims(sharding: Sharding, graph: ModelGraph) -> Checked[Mapping[str, int]]:
    """The spec's overrides, by base parameter."""
    if not sharding.dims:
        return Success({})
    dims = {parameter.name: len(parameter.shape) for parameter in graph.parameters}
    names = Names(dims)
    errors: list[Diagnostic] = []
    for rule in sharding.dims:
        path = f"sharding.dims.{rule.pattern}"
        errors += names.unmatched(path, rule.pattern, "parameter")
        legal = [str(dim) for dim in range(min((dims[name] for name in names.matching(rule.pattern)), default=0))]
        if names.matching(rule.pattern) and rule.value not in legal:
            hint = f"use {either(legal)}" if legal else "remove the rule"
            errors.append(codes.INVALID_VALUE.at(path, f"{rule.pattern} has no dim {rule.value}", hint))
    return unless(errors, {} if errors else {name: int(dim) for name, dim in names.assign(sharding.dims).items()})


def uneven_shards(layout: Layout) -> Iterator[Diagnostic]:
    reported = set()
    for parameter in layout.parameters:
        shape = list(parameter.shape)
        for split in parameter.splits:
            degree, pattern = layout.mesh.size(split.axis), generalize(parameter.name)
            if split.dim and shape[split.dim] % degree and pattern not in reported:
                reported.add(pattern)
                legal = [dim for dim, size in enumerate(shape) if dim == 0 or size % degree == 0]
                message = f"FSDP cannot cut dim {split.dim} of {pattern}, of size {shape[split.dim]}, into {degree}"
                yield codes.UNEVEN_SHARD.at("sharding.dims", message, f"the dim may be {either(legal)}")
            shape[split.dim] //= degree
