"""Judges mappings, first by each engine's sharding rules and then by the GPU's memory, and finds valid ones."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

from shardplan.compiler.serving.engine import Engine
from shardplan.compiler.serving.footprints import GpuFootprint, capacity_of, footprints_of, with_rates
from shardplan.compiler.serving.memory_rules import check_memory
from shardplan.compiler.serving.memory_settings import read_memory_settings
from shardplan.compiler.serving.needs import Needs, pod_size
from shardplan.compiler.serving.roofline import rates_of
from shardplan.compiler.serving.shape_rules import Case, check_shape
from shardplan.compiler.serving.shard_counts import shard_counts
from shardplan.compiler.wording import either
from shardplan.schemas.codes import serving as codes
from shardplan.schemas.diagnostic import Diagnostic, Diagnostics, has_errors
from shardplan.schemas.serving import DEP, TEP, TP, Capacity, ParallelMapping, Verdict
from shardplan.schemas.serving.shape import ServingShape
from shardplan.schemas.serving.versions import version_text

# A load that needs more GPUs than this calls for more workers, not for a larger one.
MOST_GPUS_SEARCHED = 256


def candidates(shape: ServingShape, gpus: int, gpus_per_node: int | None = None) -> Iterator[ParallelMapping]:
    """Each strategy on all GPUs. If they fill several nodes, also each in one node, with stages or groups across."""
    strategies: tuple[type[ParallelMapping], ...] = (TP, TEP, DEP) if shape.experts else (TP,)
    yield from (strategy(devices=gpus) for strategy in strategies)
    if gpus_per_node and gpus > gpus_per_node and gpus % gpus_per_node == 0:
        nodes = gpus // gpus_per_node
        yield from (strategy(devices=gpus, stages=nodes) for strategy in strategies[: 1 if gpus_per_node == 1 else 3])
        if shape.experts and gpus_per_node > 1:  # without experts, the groups might as well be workers of their own
            yield from (strategy(devices=gpus, data_groups=nodes) for strategy in (TP, TEP))


def either_mapping(verdicts: Iterable[Verdict]) -> str:
    labels = [verdict.mapping.label for verdict in verdicts]
    return " or ".join(labels) if any("," in label for label in labels) else either(labels)


def model_warnings(shape: ServingShape, needs: Needs) -> Iterator[Diagnostic]:
    """The warnings and notes that do not depend on the mapping."""
    for key in shape.unknown:
        message = f"the config gives no usable {key}, so memory and the rules that need it were not checked"
        yield codes.SIZE_UNKNOWN.at("model.source", message, "add it to a copy of config.json, or check these by hand")
    if (engine := needs.engine) and needs.memory_bytes is not None:
        settings = read_memory_settings(engine.memory_flags, engine.as_flags(needs.arguments), shape)
        if settings.unread:
            message = f"memory was estimated without {', '.join(settings.unread)}"
            yield codes.UNREAD_SETTINGS.at("", message, "write the values out as flags, or check the memory by hand")
    if engine and engine.version[:2] > engine.newest[:2]:
        message = f"{engine.release_title} is judged by the rules of {version_text(engine.newest)}, the newest known"
        yield codes.ENGINE_VERSION.at("", message, "check that release's notes for changed flags")
    if needs.context and shape.context and needs.context > shape.context:
        message = f"a context of {needs.context} is past the model's {shape.context} positions"
        hint = "engines refuse that unless the model's RoPE scaling extends them"
        yield codes.CONTEXT_TOO_LONG.at("serving.context", message, hint)


def unknown_memory(shape: ServingShape, needs: Needs) -> Diagnostics:
    if needs.memory_bytes is None or not shape.unknown:
        return ()
    message = f"whether it fits on the device is not known, because the config gives no usable {shape.unknown[0]}"
    hint = "add that to a copy of config.json, or give no GPU to check the sharding alone"
    return (codes.MEMORY_UNKNOWN.at("", message, hint),)


def _cases(shape: ServingShape, mapping: ParallelMapping, needs: Needs) -> Iterator[tuple[Engine, Case]]:
    for engine in needs.engines:
        rules = engine.rules(needs.start(engine, shape, mapping))
        yield engine, Case(shape, mapping, rules, shard_counts(shape, mapping, rules), needs.replicate_kv_heads)


def _shape_findings(cases: list[tuple[Engine, Case]]) -> Iterator[Diagnostic]:
    """Each finding once. One that applies to only some of the engines names them."""
    engines: dict[tuple[str, str], list[str]] = defaultdict(list)
    first: dict[tuple[str, str], Diagnostic] = {}
    for engine, case in cases:
        for found in check_shape(case):
            titles = engines[found.code, found.message]
            titles += [] if engine.title in titles else [engine.title]
            first.setdefault((found.code, found.message), found)
    for key, found in first.items():
        if len(engines[key]) < len(cases):
            yield found.reworded(f"{found.message} (on {' and '.join(engines[key])})")
        else:
            yield found


def _footprints(engine: Engine, case: Case, needs: Needs) -> list[GpuFootprint]:
    arguments = engine.as_flags(needs.arguments)
    settings = read_memory_settings(engine.memory_flags, arguments, case.shape, case.rules.usable_share)
    return list(footprints_of(engine, case, settings, needs))


def _room(gpus: list[GpuFootprint], mapping: ParallelMapping, needs: Needs) -> tuple[Capacity, Diagnostics]:
    """The least room on any of these GPUs, and what does not fit."""
    capacity = capacity_of(gpus, mapping.attention_dp_size, needs)
    problem = check_memory(capacity, gpus, needs)
    return capacity, (problem,) if problem else ()


def _memory(cases: list[tuple[Engine, Case]], needs: Needs) -> tuple[Capacity, Diagnostics]:
    """The least room and the lowest rates of any of the engines, and what does not fit."""
    stages = [(case, _footprints(engine, case, needs)) for engine, case in cases]
    capacity, problems = _room([gpu for _, each in stages for gpu in each], cases[0][1].mapping, needs)
    if has_errors(problems):
        return capacity, problems
    return with_rates(capacity, [found for case, each in stages if (found := rates_of(case, each, needs))]), problems


def judge(shape: ServingShape, mapping: ParallelMapping, needs: Needs) -> Verdict:
    if needs.argument_errors:
        return Verdict(mapping=mapping, capacity=None, diagnostics=needs.argument_errors)
    cases = list(_cases(shape, mapping, needs))
    findings = tuple(_shape_findings(cases))
    capacity = None
    if not has_errors(findings):
        findings += unknown_memory(shape, needs)
        if not shape.unknown:
            capacity, problems = _memory(cases, needs)
            findings += problems
    if has_errors(findings):  # notes about a rejected mapping would only distract
        findings = tuple(found for found in findings if found.severity == "error")
    return Verdict(mapping=mapping, capacity=capacity, diagnostics=(*findings, *model_warnings(shape, needs)))


def judge_all(shape: ServingShape, counts: Iterable[int], needs: Needs) -> tuple[Verdict, ...]:
    return tuple(
        judge(shape, mapping, needs) for gpus in counts for mapping in candidates(shape, gpus, needs.gpus_per_node)
    )


def _valid_on(shape: ServingShape, gpus: int, needs: Needs) -> tuple[Verdict, ...]:
    def may_be_valid(mapping: ParallelMapping) -> bool:
        """Most counts break the first rule, or do not fit on the first engine. Stopping there keeps a search short."""
        if any(has_errors(check_shape(case)) for _, case in _cases(shape, mapping, needs)):
            return False
        if shape.unknown:
            return True
        engine, case = next(_cases(shape, mapping, needs))
        _, problems = _room(_footprints(engine, case, needs), mapping, needs)
        return not has_errors(problems)

    def fills_its_nodes(mapping: ParallelMapping) -> bool:
        """11 GPUs, say, would take 11 nodes."""
        node = needs.gpus_per_node
        return node is None or gpus // pod_size(mapping, node) == math.ceil(gpus / node)

    verdicts = (
        judge(shape, mapping, needs)
        for mapping in candidates(shape, gpus, needs.gpus_per_node)
        if fills_its_nodes(mapping) and may_be_valid(mapping)
    )
    return tuple(verdict for verdict in verdicts if verdict.valid)


def _first_valid(shape: ServingShape, counts: Iterable[int], needs: Needs) -> tuple[Verdict, ...]:
    for gpus in counts:
        if valid := _valid_on(shape, gpus, needs):
            return valid
    return ()


def smallest(shape: ServingShape, needs: Needs) -> tuple[Verdict, ...]:
    """The valid mappings on the fewest GPUs that have any."""
    return _first_valid(shape, range(1, MOST_GPUS_SEARCHED + 1), needs)


def _nearest_valid(shape: ServingShape, gpus: int, needs: Needs) -> tuple[Verdict, ...]:
    """The valid mappings on as many GPUs, or else those on the next lower and the next higher count."""
    if same_count := _valid_on(shape, gpus, needs):
        return same_count
    fewer = _first_valid(shape, range(gpus - 1, 0, -1), needs)
    more = _first_valid(shape, range(gpus + 1, MOST_GPUS_SEARCHED + 1), needs)
    return (*fewer, *more)


def diagnostics_for(shape: ServingShape, verdict: Verdict, needs: Needs, path: str) -> Diagnostics:
    """The findings about a mapping that the user chose, placed at `path`. Errors offer the nearest valid mappings."""
    offer = ""
    if (
        not verdict.valid
        and not unknown_memory(shape, needs)
        and (others := _nearest_valid(shape, verdict.mapping.devices, needs))
    ):
        offer = f". {either_mapping(others)} would work"
    general = tuple(model_warnings(shape, needs))
    return tuple(
        found.with_path(path).reworded(f"{verdict.mapping.label}: {found.message}", found.hint + offer)
        for found in verdict.diagnostics
        if found not in general
    )
