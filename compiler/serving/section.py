"""Compiles a spec's `serving` section, and judges a stored one again."""

from collections.abc import Iterator, Sequence
from typing import Literal, get_args

from returns.result import Failure, Result, Success

from shardplan.compiler.devices import GPUS, hardware_of
from shardplan.compiler.passes.cluster import resolve_cluster
from shardplan.compiler.results import Checked, errors_of
from shardplan.compiler.serving.adapters import (
    certain_adapters,
    check_adapter,
    limited_layers,
    raised_limits,
    served_adapter,
)
from shardplan.compiler.serving.arguments import Arguments
from shardplan.compiler.serving.engines import ENGINES
from shardplan.compiler.serving.needs import Needs
from shardplan.compiler.serving.verdicts import (
    MOST_GPUS_SEARCHED,
    diagnostics_for,
    either_mapping,
    judge,
    model_warnings,
    smallest,
    unknown_memory,
)
from shardplan.compiler.wording import either, suggest
from shardplan.schemas.codes import INVALID_VALUE
from shardplan.schemas.codes import serving as codes
from shardplan.schemas.diagnostic import Diagnostic, Diagnostics, has_errors
from shardplan.schemas.plan import PlannedCluster, PlannedPhase, PlannedServing
from shardplan.schemas.plan.adapters import ResolvedAdapter, exports_whole_model
from shardplan.schemas.serving import ParallelMapping, Phase, ServingNeeds, Verdict
from shardplan.schemas.serving.adapter import ServedAdapter
from shardplan.schemas.serving.shape import ServingShape
from shardplan.schemas.serving.versions import parse_version
from shardplan.schemas.spec import Cluster, Serving


def _cluster(section: Serving, shared: Cluster) -> Checked[PlannedCluster]:
    def under_serving(errors: Diagnostics) -> Diagnostics:
        return tuple(found.with_path(f"serving.{found.path}") for found in errors)

    if section.cluster is None:
        return resolve_cluster(shared)
    return resolve_cluster(section.cluster).alt(under_serving)


def _unknown_engine(section: ServingNeeds) -> Diagnostics:
    if section.engine is None or section.engine in ENGINES:
        return ()
    message = f"serving.engine should be {either(ENGINES)}, not {section.engine}"
    return (INVALID_VALUE.at("serving.engine", message, suggest(section.engine.lower(), ENGINES, "change it")),)


def _argument_errors(section: ServingNeeds) -> Diagnostics:
    engine = ENGINES.get(section.engine or "")
    if engine is None:
        return ()
    errors = engine.argument_errors(Arguments(section.engine_args))
    return tuple(found.with_path("serving.engine_args") for found in errors)


def settings_errors(section: Serving, shared: Cluster) -> Diagnostics:
    """The mistakes that can be found without the model: in the cluster and in the engine's name."""
    return (*errors_of(_cluster(section, shared)), *_unknown_engine(section))


def _needs(section: ServingNeeds, cluster: PlannedCluster, phase: Phase, adapter: ServedAdapter | None) -> Needs:
    engine = ENGINES.get(section.engine or "")
    return Needs(
        engine=engine and engine.at(parse_version(section.engine_version or "")),
        arguments=Arguments(section.engine_args),
        replicate_kv_heads=section.kv_replication,
        memory_bytes=cluster.memory_bytes,
        cache_dtype=section.cache_dtype,
        context=section.context,
        concurrency=section.concurrency if phase == "decode" else 1,
        device=cluster.device,
        hardware=hardware_of(cluster) if cluster.device in GPUS else None,
        gpus_per_node=cluster.devices_per_node,
        adapter=adapter,
    )


def _merit(verdict: Verdict, needs: Needs, phase: Phase) -> tuple[int, float, int]:
    """Speed counts only under a given load, and rates that agree to two digits count as equal."""
    warnings = sum(found.severity == "warning" for found in verdict.diagnostics)
    if (capacity := verdict.capacity) is None:
        return -warnings, 0, 0
    rate = capacity.prefill_rate if phase == "prefill" else capacity.decode_rate
    return -warnings, float(f"{rate:.2g}") if rate and needs.context else 0, capacity.tokens or 0


def _auto_mapping(shape: ServingShape, needs: Needs, gpus: int, phase: Phase) -> Checked[ParallelMapping]:
    """Of the valid mappings on the fewest GPUs, the one with the fewest warnings, then by speed, then by room."""
    path = f"serving.{phase}"
    if unknown := unknown_memory(shape, needs):
        return Failure(tuple(found.with_path(path) for found in unknown))
    fewest = smallest(shape, needs)
    if fewest and fewest[0].mapping.devices <= gpus:
        return Success(max(fewest, key=lambda verdict: _merit(verdict, needs, phase)).mapping)
    if fewest:
        hint = f"{either_mapping(fewest)} would, in a larger cluster"
    else:
        hint = f"not even {MOST_GPUS_SEARCHED} do: lower the load, or use larger GPUs"
    return Failure((codes.NO_MAPPING.at(path, f"no mapping of up to {gpus} GPUs holds {needs.load}", hint),))


def _plan_phase(
    shape: ServingShape, needs: Needs, cluster: PlannedCluster, phase: Phase, given: ParallelMapping | None
) -> Checked[tuple[PlannedPhase, Diagnostics]]:
    """The plan for one phase, with its warnings and notes. `given` is None for `auto`."""
    path = f"serving.{phase}"
    gpus = cluster.nodes * cluster.devices_per_node

    def checked(mapping: ParallelMapping) -> Checked[tuple[PlannedPhase, Diagnostics]]:
        verdict = judge(shape, mapping, needs)
        found = diagnostics_for(shape, verdict, needs, path)
        if mapping.devices > gpus:
            message = f"{mapping.label} needs {mapping.devices} GPUs, and the cluster has {gpus}"
            found += (codes.CLUSTER_TOO_SMALL.at(path, message, "raise the cluster's nodes or devices_per_node"),)
        if has_errors(found):
            return Failure(found)
        return Success((PlannedPhase(mapping=mapping, is_auto=given is None, capacity=verdict.capacity), found))

    if given is None:
        return _auto_mapping(shape, needs, gpus, phase).bind(checked)
    return checked(given)


def _adapter_findings(adapter: ServedAdapter | None, shape: ServingShape, needs: Needs) -> Diagnostics:
    return tuple(check_adapter(adapter, shape, needs.engines, "set merge: true"))


def _adapter_warnings(adapters: Sequence[ResolvedAdapter], shape: ServingShape, needs: Needs) -> Iterator[Diagnostic]:
    """For an adapter that is served as long as the run adds no token rows to it."""
    cause = "the run trains such rows if the data labels a token that the model never learned"
    for found in _adapter_findings(served_adapter(adapters), shape, needs) if needs.adapter else ():
        is_error = found.severity == "error"
        yield codes.ADAPTER_MAY_NOT_SERVE.at(found.path, f"{found.message}: {cause}", found.hint) if is_error else found


def _plan_section(
    section: Serving, cluster: PlannedCluster, shape: ServingShape, adapters: Sequence[ResolvedAdapter]
) -> Checked[tuple[PlannedServing, Diagnostics]]:
    adapter = None if exports_whole_model(adapters) else served_adapter(certain_adapters(adapters))

    def plan_phase(phase: Phase, given: ParallelMapping | Literal["auto"]) -> Checked[tuple[PlannedPhase, Diagnostics]]:
        needs = _needs(section, cluster, phase, adapter)
        return _plan_phase(shape, needs, cluster, phase, None if given == "auto" else given)

    needs = _needs(section, cluster, "decode", adapter)
    general = tuple(model_warnings(shape, needs))
    if has_errors(refused := _adapter_findings(adapter, shape, needs)):
        return Failure(refused + general)
    prefill, decode = plan_phase("prefill", section.prefill), plan_phase("decode", section.decode)
    if errors := errors_of(prefill, decode):
        return Failure(errors + general)
    about_adapter = (*_adapter_warnings(adapters, shape, needs), *raised_limits(needs, shape), *limited_layers(needs))
    settings = {name: getattr(section, name) for name in ServingNeeds.model_fields}
    return Result.do(
        (
            PlannedServing(
                **settings,
                cluster=cluster,
                prefill=planned_prefill,
                decode=planned_decode,
                shape=shape,
                adapter=adapter,
            ),
            (*general, *about_adapter, *prefill_notes, *decode_notes),
        )
        for planned_prefill, prefill_notes in prefill
        for planned_decode, decode_notes in decode
    )


def compile_serving(
    section: Serving, shared: Cluster, shape: ServingShape, adapters: Sequence[ResolvedAdapter] = ()
) -> Checked[tuple[PlannedServing, Diagnostics]]:
    """The plan's `serving` entry, with its warnings and notes.

    `shared` is the spec's top-level cluster, and `adapters` are those that the spec trains.
    """
    if errors := settings_errors(section, shared) or _argument_errors(section):
        return Failure(errors)
    return _cluster(section, shared).bind(lambda cluster: _plan_section(section, cluster, shape, adapters))


def broken_mappings(planned: PlannedServing) -> Diagnostics:
    """Judges a plan's mappings and its adapter again, from the plan alone and by today's rules."""
    if errors := _argument_errors(planned):
        return errors
    shape, cluster = planned.shape, planned.cluster
    for_prefill, for_decode = (_needs(planned, cluster, phase, planned.adapter) for phase in get_args(Phase))
    prefill = _plan_phase(shape, for_prefill, cluster, "prefill", planned.prefill.mapping)
    decode = _plan_phase(shape, for_decode, cluster, "decode", planned.decode.mapping)
    refused = (found for found in _adapter_findings(planned.adapter, shape, for_decode) if found.severity == "error")
    return (*_unknown_engine(planned), *refused, *errors_of(prefill, decode))
