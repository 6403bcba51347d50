"""Compiles a spec's `serving` section, and judges a stored one again."""

from returns.result import Failure, Result, Success

from shardplan.compiler.passes.cluster import resolve_cluster
from shardplan.compiler.results import Checked, errors_of
from shardplan.compiler.serving.arguments import Arguments
from shardplan.compiler.serving.engines import ENGINES
from shardplan.compiler.serving.needs import Needs
from shardplan.compiler.serving.verdicts import MOST_GPUS_SEARCHED, diagnostics_for, judge, model_warnings, smallest
from shardplan.compiler.wording import either, suggest
from shardplan.schemas.codes import INVALID_VALUE
from shardplan.schemas.codes import serving as codes
from shardplan.schemas.diagnostic import Diagnostics, has_errors
from shardplan.schemas.plan import PlannedCluster, PlannedPhase, PlannedServing
from shardplan.schemas.serving import ParallelMapping, Phase, ServingNeeds, Verdict
from shardplan.schemas.serving.shape import ServingShape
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


def _needs(section: ServingNeeds, cluster: PlannedCluster, phase: Phase) -> Needs:
    return Needs(
        engine=ENGINES.get(section.engine or ""),
        arguments=Arguments(section.engine_args),
        replicate_kv_heads=section.kv_replication,
        memory_bytes=cluster.memory_bytes,
        cache_dtype=section.cache_dtype,
        context=section.context,
        concurrency=section.concurrency if phase == "decode" else 1,
    )


def _cache_tokens(verdict: Verdict) -> int:
    if verdict.capacity is None:
        return 0
    return verdict.capacity.tokens or 0


def _auto_mapping(shape: ServingShape, needs: Needs, gpus: int, path: str) -> Checked[ParallelMapping]:
    """Of the valid mappings on the fewest GPUs, the one with the largest KV cache."""
    fewest = smallest(shape, needs)
    if fewest and fewest[0].mapping.devices <= gpus:
        return Success(max(fewest, key=_cache_tokens).mapping)
    if fewest:
        hint = f"{either(each.mapping.label for each in fewest)} would, in a larger cluster"
    else:
        hint = f"not even {MOST_GPUS_SEARCHED} do: lower the load, or use larger GPUs"
    return Failure((codes.NO_MAPPING.at(path, f"no mapping of up to {gpus} GPUs holds {needs.load}", hint),))


def _plan_phase(
    shape: ServingShape, section: ServingNeeds, cluster: PlannedCluster, phase: Phase, given: ParallelMapping | None
) -> Checked[tuple[PlannedPhase, Diagnostics]]:
    """The plan for one phase, with its warnings and notes. `given` is None for `auto`."""
    needs = _needs(section, cluster, phase)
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
        return _auto_mapping(shape, needs, gpus, path).bind(checked)
    return checked(given)


def _plan_section(
    section: Serving, cluster: PlannedCluster, shape: ServingShape
) -> Checked[tuple[PlannedServing, Diagnostics]]:
    prefill = _plan_phase(shape, section, cluster, "prefill", None if section.prefill == "auto" else section.prefill)
    decode = _plan_phase(shape, section, cluster, "decode", None if section.decode == "auto" else section.decode)
    general = tuple(model_warnings(shape, _needs(section, cluster, "decode")))
    if errors := errors_of(prefill, decode):
        return Failure(errors + general)
    settings = {name: getattr(section, name) for name in ServingNeeds.model_fields}
    return Result.do(
        (
            PlannedServing(**settings, cluster=cluster, prefill=planned_prefill, decode=planned_decode, shape=shape),
            general + prefill_notes + decode_notes,
        )
        for planned_prefill, prefill_notes in prefill
        for planned_decode, decode_notes in decode
    )


def compile_serving(
    section: Serving, shared: Cluster, shape: ServingShape
) -> Checked[tuple[PlannedServing, Diagnostics]]:
    """The plan's `serving` entry, with its warnings and notes. `shared` is the spec's top-level cluster."""
    if errors := settings_errors(section, shared) or _argument_errors(section):
        return Failure(errors)
    return _cluster(section, shared).bind(lambda cluster: _plan_section(section, cluster, shape))


def broken_mappings(planned: PlannedServing) -> Diagnostics:
    """Judges a plan's mappings again, from the plan alone and by today's rules."""
    if errors := _argument_errors(planned):
        return errors
    prefill = _plan_phase(planned.shape, planned, planned.cluster, "prefill", planned.prefill.mapping)
    decode = _plan_phase(planned.shape, planned, planned.cluster, "decode", planned.decode.mapping)
    return (*_unknown_engine(planned), *errors_of(prefill, decode))
