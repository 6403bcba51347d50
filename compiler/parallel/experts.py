"""Expert parallelism: which experts modules are split over the expert axis."""

import math
from collections.abc import Iterator, Sequence

from returns.result import Success

from shardplan.compiler.network import is_called
from shardplan.compiler.parallel.mesh import divisors
from shardplan.compiler.parallel.patterns import Names
from shardplan.compiler.results import Checked, unless
from shardplan.compiler.wording import either
from shardplan.schemas import codes
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.graph import ModelGraph
from shardplan.schemas.graph.modules import Experts
from shardplan.schemas.mesh import Parallel
from shardplan.schemas.spec import Spec

DISPATCH, REPLICATE = "dispatch", "replicate"


def _degree_errors(degrees: Parallel, split: Sequence[Experts], graph: ModelGraph) -> Iterator[Diagnostic]:
    if not split:
        has_experts = any(isinstance(module, Experts) for module in graph.modules)
        lack = "none of its experts can take tokens from other ranks" if has_experts else "it has no fused experts"
        message = f"expert={degrees.expert} does not apply to {graph.architecture}: {lack}"
        yield codes.EXPERT_ON_DENSE.at("parallel.expert", message, "expert may only be 1 here")
    elif uneven := next((experts for experts in split if experts.count % degrees.expert), None):
        legal = divisors(math.gcd(degrees.expert_span, *(experts.count for experts in split)))
        message = f"expert={degrees.expert} does not divide the {uneven.count} experts of {graph.architecture}"
        yield codes.EXPERTS_NOT_DIVISIBLE.at("parallel.expert", message, f"expert may be {either(legal)} here")


def resolve_experts(spec: Spec, graph: ModelGraph) -> Checked[tuple[str, ...]]:
    if spec.degrees.expert == 1 and not spec.sharding.expert:
        return Success(())
    candidates = [
        module
        for module in graph.modules
        if isinstance(module, Experts) and module.dispatchable and is_called(module.name, graph)
    ]
    names = Names(experts.name for experts in candidates)
    errors = list(names.check("sharding.expert", spec.sharding.expert, (DISPATCH, REPLICATE), "experts module"))
    if spec.degrees.expert == 1:
        return unless(errors, ())
    overrides = names.assign(spec.sharding.expert)
    split = [experts for experts in candidates if overrides.get(experts.name) != REPLICATE]
    return unless((*errors, *_degree_errors(spec.degrees, split, graph)), tuple(experts.name for experts in split))
