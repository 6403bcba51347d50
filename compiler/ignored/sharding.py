"""The keys of `sharding` and `cluster` that the chosen layout goes without."""

from collections.abc import Iterator, Sequence

from shardplan.compiler.ignored.wording import cannot_honour, without_effect
from shardplan.compiler.job import micro_batches_of
from shardplan.compiler.network import without_base_layer
from shardplan.compiler.parallel.fsdp_rules import FREE
from shardplan.compiler.parallel.patterns import Names
from shardplan.compiler.parallel.tensor import SPLITTING_STYLES
from shardplan.compiler.search.choices import Choice
from shardplan.schemas.base import Rule
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.mesh import FSDP_AXES
from shardplan.schemas.plan.layout import ShardedUnit

_UNSHARDED = "FSDP shards nothing on this mesh"


def _governed(rules: Sequence[Rule], names: Names) -> Iterator[tuple[Rule, list[str]]]:
    """Each rule, with the names that no narrower rule gives another value."""
    assigned = names.assign(rules)
    for rule in rules:
        yield rule, [name for name in names.matching(rule.pattern) if assigned[name] == rule.value]


def _gathering(choice: Choice) -> Iterator[Diagnostic]:
    job, mesh = choice.job, choice.layout.mesh
    keep, defer = job.spec.sharding.keep_gathered, job.spec.sharding.defer_reduction
    if isinstance(keep, bool) and not choice.is_sharded:
        yield without_effect("sharding.keep_gathered", _UNSHARDED)
    elif keep is False and choice.settings.keep_gathered:
        reason = "defer_reduction keeps the weights gathered"
        yield cannot_honour("sharding.keep_gathered", reason, "remove it, or set sharding.defer_reduction: false")

    path = "sharding.defer_reduction"
    if defer is True and not job.placing.can_defer and (choice.is_sharded or mesh.replicate > 1):
        reason = (
            "in mixed precision, FSDP can defer only if every micro-batch uses every weight, "
            f"and {job.placing.graph.architecture} is not known to"
        )
        yield cannot_honour(path, reason)
    elif isinstance(defer, bool) and not choice.is_sharded:
        yield without_effect(path, _UNSHARDED)
    elif defer is True and not micro_batches_of(job, mesh, choice.settings.micro_batch_tokens).may_accumulate:
        yield without_effect(path, "a step is one micro-batch, so keep_gathered does as much")


def _unit_rules(choice: Choice) -> Iterator[Diagnostic]:
    if not choice.is_sharded:
        yield without_effect("sharding.units", f"{_UNSHARDED}, so no unit frees its weights")
        return
    units = [unit for unit in choice.layout.units if isinstance(unit, ShardedUnit)]
    unit_of = {module: unit for unit in units for module in unit.modules}
    names = Names(module.name for module in choice.job.placing.graph.modules)
    for rule, modules in _governed(choice.job.spec.sharding.units, names):
        path = f"sharding.units.{rule.pattern}"
        found = [unit_of[module] for module in modules if module in unit_of]
        kept = next((unit for unit in found if rule.value == FREE and not unit.reshard_after_forward), None)
        if not found:
            yield without_effect(path, "it decides over no weight that FSDP shards")
        elif kept and choice.settings.keep_gathered:
            hint = "remove it, or turn sharding.keep_gathered and sharding.defer_reduction off"
            yield cannot_honour(path, "every unit is kept gathered", hint)
        elif kept:
            hint = f"remove it, or give {' and '.join(kept.modules)} all {FREE}"
            yield cannot_honour(path, f"{kept.name} is one unit, which another of its modules keeps gathered", hint)


def _tensor_rules(choice: Choice) -> Iterator[Diagnostic]:
    placing, degree = choice.job.placing, choice.layout.mesh.tensor
    if degree == 1:
        yield without_effect("sharding.tensor", "the tensor degree is 1")
        return
    styled = set(map(without_base_layer, placing.tensor.styles))
    names = Names(each.name for each in (*placing.graph.modules, *placing.graph.parameters))
    for rule, layers in _governed(choice.job.spec.sharding.tensor, names):
        whole = next((name for name in layers if name not in styled), None)
        if whole and rule.value in SPLITTING_STYLES:
            reason = (
                f"{whole} stays whole, as does any layer that {degree} does not divide, that is tied to one "
                "with another style, or that is in the experts or a tower"
            )
            yield cannot_honour(f"sharding.tensor.{rule.pattern}", reason)


def _sequence_split(choice: Choice) -> Iterator[Diagnostic]:
    path = "sharding.sequence_parallel"
    if choice.layout.mesh.tensor == 1:
        yield without_effect(path, "the tensor degree is 1")
    elif choice.layout.sequence is None:
        yield from (cannot_honour(path, decision.reason) for decision in choice.job.placing.tensor.decisions)


def _dim_rules(choice: Choice) -> Iterator[Diagnostic]:
    sharded = {
        parameter.origin.base_name: parameter
        for parameter in choice.layout.parameters
        if any(split.axis in FSDP_AXES for split in parameter.splits)
    }
    names = Names(parameter.name for parameter in choice.job.placing.graph.parameters)
    for rule, parameters in _governed(choice.job.spec.sharding.dims, names):
        path = f"sharding.dims.{rule.pattern}"
        found = [sharded[name] for name in parameters if name in sharded]
        if not found:
            yield without_effect(path, "it decides over no weight that FSDP shards")
        elif any(parameter.unpacked for parameter in found):
            yield cannot_honour(path, "a quantised weight is sharded as rows of bytes")


def ignored_sharding(choice: Choice) -> Iterator[Diagnostic]:
    sharding, cluster = choice.job.spec.sharding, choice.job.cluster
    yield from _gathering(choice)
    if sharding.units:
        yield from _unit_rules(choice)
    if sharding.tensor:
        yield from _tensor_rules(choice)
    if sharding.sequence_parallel != "auto":
        yield from _sequence_split(choice)
    if sharding.dims:
        yield from _dim_rules(choice)
    if sharding.expert and choice.layout.mesh.expert == 1:
        yield without_effect("sharding.expert", "the expert degree is 1")
    if sharding.pipeline_schedule != "auto" and choice.layout.pipeline is None:
        yield without_effect("sharding.pipeline_schedule", "the pipeline degree is 1")
    if sharding.pipeline_stages and choice.layout.pipeline is None:
        yield without_effect("sharding.pipeline_stages", "the pipeline degree is 1")
    if sharding.ignore and not choice.is_sharded and not sharding.cpu_offload:
        yield without_effect("sharding.ignore", _UNSHARDED)
    if sharding.cpu_offload and cluster.device_type == "cpu":
        yield without_effect("sharding.cpu_offload", "a CPU's tensors are in host memory already")
    if cluster.network_gbps is not None and cluster.nodes == 1:
        yield without_effect("cluster.network_gbps", "the job runs on one node")
