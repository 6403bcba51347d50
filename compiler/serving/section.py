"""Compiles a spec's `serving` section, and judges a stored one again."""

from collections.abc import Iterator
from dataclasses import replace

from returns.result import Failure, Success

from shardplan.compiler.passes.cluster import resolve_cluster
from shardplan.compiler.results import Checked, errors_of
from shardplan.compiler.serving.arguments import Arguments
from shardplan.compiler.serving.engines import ENGINES
from shardplan.compiler.serving.verdicts import (
    MOST_GPUS_SEARCHED,
    Needs,
    diagnostics_for,
    judge,
    model_warnings,
    smallest,
)
from shardplan.compiler.wording import either, suggest
from shardplan.schemas.codes import INVALID_VALUE
from shardplan.schemas.codes import serving as codes
from shardplan.schemas.diagnostic import Diagnostic, Diagnostics, has_errors
from shardplan.schemas.plan import PlannedCluster, PlannedPhase, PlannedServing
from shardplan.schemas.serving import ParallelMapping, Phase, ServingNeeds
from shardplan.schemas.serving.shape import ServingShape
from shardplan.schemas.spec import Cluster, Serving


def _cluster(section: Serving, shared: Cluster) -> Checked[PlannedCluster]:
    def moved(errors: Diagnostics) -> Diagnostics:
        return tuple(found.model_copy(update={"path": f"serving.{found.path}"}) for found in errors)

    return resolve_cluster(shared) if section.cluster is None else resolve_cluster(section.cluster).alt(moved)


def _engine_errors(section: ServingNeeds) -> Iterator[Diagnostic]:
    if section.engine is not None and section.engine not in ENGINES:
        message = f"serving.engine should be {either(ENGINES)}, not {section.engine}"
        yield INVALID_VALUE.at("serving.engine", message, suggest(section.engine.lower(), ENGINES, "change it"))


def settings_errors(section: Serving, shared: Cluster) -> Diagnostics:
    """What can be known even if the model cannot be found."""
    return (*errors_of(_cluster(section, shared)), *_engine_errors(section))


def _needs(section: ServingNeeds, cluster: PlannedCluster, phase: Phase) -> Needs:
    needs = Needs(
        engine=ENGINES.get(section.engine or ""),
        arguments=Arguments(section.engine_args),
        replicate_kv_heads=section.kv_replication,
        memory_bytes=cluster.memory_bytes,
        cache_dtype=section.cache_dtype,
        context=section.context,
    )
    return replace(needs, concurrency=section.concurrency) if phase == "decode" else needs


def _chosen(shape: ServingShape, needs: Needs, gpus: int, path: str) -> Checked[ParallelMapping]:
    fewest = smallest(shape, needs)
    if fewest and fewest[0].mapping.devices <= gpus:
        return Success(max(fewest, key=lambda each: (each.capacity and each.capacity.tokens) or 0).mapping)
    hint = f"not even {MOST_GPUS_SEARCHED} do: lower the load, or use larger GPUs"
    if fewest:
        hint = f"{either(each.mapping.label for each in fewest)} would, in a larger cluster"
    return Failure((codes.NO_MAPPING.at(path, f"no mapping of up to {gpus} GPUs holds {needs.load}", hint),))


def _phase(
    shape: ServingShape, section: ServingNeeds, cluster: PlannedCluster, phase: Phase, given: ParallelMapping | None
) -> Checked[tuple[PlannedPhase, Diagnostics]]:
    needs, path, gpus = _needs(section, cluster, phase), f"serving.{phase}", cluster.nodes * cluster.devices_per_node
    chosen = _chosen(shape, needs, gpus, path) if given is None else Success(given)
    if isinstance(chosen, Failure):
        return Failure(chosen.failure())
    verdict = judge(shape, chosen.unwrap(), needs)
    found, mapping = diagnostics_for(shape, verdict, needs, path), verdict.mapping
    if mapping.devices > gpus:
        message = f"{mapping.label} needs {mapping.devices} GPUs, and the cluster has {gpus}"
        found += (codes.CLUSTER_TOO_SMALL.at(path, message, "raise the cluster's nodes or devices_per_node"),)
    if has_errors(found):
        return Failure(found)
    return Success((PlannedPhase(mapping=mapping, is_auto=given is None, capacity=verdict.capacity), found))


def compile_serving(
    section: Serving, shared: Cluster, shape: ServingShape
) -> Checked[tuple[PlannedServing, Diagnostics]]:
    """The plan's entry, with its warnings and notes. `shared` is the spec's own cluster."""
    if errors := settings_errors(section, shared):
        return Failure(errors)
    cluster = _cluster(section, shared).unwrap()
    prefill = _phase(shape, section, cluster, "prefill", None if section.prefill == "auto" else section.prefill)
    decode = _phase(shape, section, cluster, "decode", None if section.decode == "auto" else section.decode)
    general = tuple(model_warnings(shape, _needs(section, cluster, "decode")))
    if errors := errors_of(prefill, decode):
        return Failure(errors + general)
    (planned_prefill, prefill_notes), (planned_decode, decode_notes) = prefill.unwrap(), decode.unwrap()
    planned = PlannedServing(
        **{name: getattr(section, name) for name in ServingNeeds.model_fields},
        cluster=cluster,
        prefill=planned_prefill,
        decode=planned_decode,
        shape=shape,
    )
    return Success((planned, (*general, *prefill_notes, *decode_notes)))


def broken_mappings(planned: PlannedServing) -> Diagnostics:
    """Judges a plan's mappings again, from the plan alone and by today's rules."""
    prefill = _phase(planned.shape, planned, planned.cluster, "prefill", planned.prefill.mapping)
    decode = _phase(planned.shape, planned, planned.cluster, "decode", planned.decode.mapping)
    return (*_engine_errors(planned), *errors_of(prefill, decode))
