"""Judges mappings, first by each engine's sharding rules and then by the GPU's memory, and finds valid ones."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from shardplan.compiler.serving.capacity import KVCache, kv_cache_of, weight_bytes
from shardplan.compiler.serving.engine import Engine
from shardplan.compiler.serving.memory_rules import check_memory
from shardplan.compiler.serving.memory_settings import MemorySettings, read_memory_settings
from shardplan.compiler.serving.needs import Needs
from shardplan.compiler.serving.shape_rules import Case, check_shape
from shardplan.compiler.serving.shard_counts import shard_counts
from shardplan.compiler.wording import either
from shardplan.schemas.codes import serving as codes
from shardplan.schemas.diagnostic import Diagnostic, Diagnostics, has_errors
from shardplan.schemas.serving import DEP, TEP, TP, Capacity, ParallelMapping, Verdict
from shardplan.schemas.serving.shape import ServingShape

# A load that needs more GPUs than this calls for more workers, not for a larger one.
MOST_GPUS_SEARCHED = 256

# The largest number that a `Capacity` can record. Only absurd inputs, such as 10**17 redundant experts, exceed it.
_MAX_RECORDED = 2**63 - 1


def candidates(shape: ServingShape, gpus: int) -> tuple[ParallelMapping, ...]:
    if shape.experts is None:
        return (TP(devices=gpus),)
    return (TP(devices=gpus), TEP(devices=gpus), DEP(devices=gpus))


def _memory_settings(shape: ServingShape, needs: Needs) -> MemorySettings:
    if needs.engine is None:
        return MemorySettings(context=shape.context, quantization=shape.quantization)
    return read_memory_settings(needs.engine.memory_flags, needs.engine.as_flags(needs.arguments), shape)


def model_warnings(shape: ServingShape, needs: Needs) -> Iterator[Diagnostic]:
    """The warnings that do not depend on the mapping."""
    for key in shape.unknown:
        message = f"the config gives no usable {key}, so memory and the rules that need it were not checked"
        yield codes.SIZE_UNKNOWN.at("model.source", message, "add it to a copy of config.json, or check these by hand")
    if needs.memory_bytes is not None and (unread := _memory_settings(shape, needs).unread):
        message = f"memory was estimated without {', '.join(unread)}"
        yield codes.UNREAD_SETTINGS.at("", message, "write the values out as flags, or check the memory by hand")
    if needs.context and shape.context and needs.context > shape.context:
        message = f"a context of {needs.context} is past the model's {shape.context} positions"
        hint = "engines refuse that unless the model's RoPE scaling extends them"
        yield codes.CONTEXT_TOO_LONG.at("serving.context", message, hint)


def _cases(shape: ServingShape, mapping: ParallelMapping, needs: Needs) -> Iterator[tuple[Engine, Case]]:
    for engine in needs.engines:
        rules = engine.rules(needs.arguments, mapping)
        yield engine, Case(shape, mapping, rules, shard_counts(shape, mapping, rules), needs.replicate_kv_heads)


def _shape_findings(cases: list[tuple[Engine, Case]]) -> Iterator[Diagnostic]:
    """Each finding once. One that applies to only some of the engines names them."""
    engines: dict[tuple[str, str], list[str]] = defaultdict(list)
    first: dict[tuple[str, str], Diagnostic] = {}
    for engine, case in cases:
        for found in check_shape(case):
            engines[found.code, found.message].append(engine.title)
            first.setdefault((found.code, found.message), found)
    for key, found in first.items():
        if len(engines[key]) < len(cases):
            yield found.reworded(f"{found.message} (on {' and '.join(engines[key])})")
        else:
            yield found


def _capacity(weights: int, cache: KVCache, ranks: int, settings: MemorySettings, needs: Needs) -> Capacity:
    """`weights` and `cache` describe one GPU. Each of the `ranks` attention ranks has a KV cache of its own."""
    weights_on_gpu = max(0, weights - settings.offloaded_bytes)
    tokens = requests = None
    if needs.memory_bytes is not None:
        room = settings.cache_room(needs.memory_bytes, weights_on_gpu)
        if cache.per_token:
            tokens = min(ranks * (room // cache.per_token), _MAX_RECORDED)
        if needs.context:
            request_bytes = max(1, cache.request_bytes(needs.context))
            requests = min(ranks * (room // request_bytes), _MAX_RECORDED)
    return Capacity(
        weight_bytes=min(weights_on_gpu, _MAX_RECORDED),
        cache_bytes_per_token=min(cache.per_token, _MAX_RECORDED),
        cache_bytes_per_request=min(cache.per_request, _MAX_RECORDED),
        tokens=tokens,
        requests=requests,
    )


def judge(shape: ServingShape, mapping: ParallelMapping, needs: Needs) -> Verdict:
    if needs.argument_errors:
        return Verdict(mapping=mapping, capacity=None, diagnostics=needs.argument_errors)
    cases = list(_cases(shape, mapping, needs))
    findings = tuple(_shape_findings(cases))
    capacity = None
    if not has_errors(findings) and not shape.unknown:
        settings = _memory_settings(shape, needs)
        weights = max(
            weight_bytes(shape, settings.quantization, case.shards, case.rules.redundant_experts) for _, case in cases
        )
        cache = kv_cache_of(shape, mapping.tensor_size, settings.cache_dtype or needs.cache_dtype)
        capacity = _capacity(weights, cache, mapping.attention_dp_size, settings, needs)
        findings += tuple(check_memory(capacity, cache, settings, needs))
    if has_errors(findings):  # notes about a rejected mapping would only distract
        findings = tuple(found for found in findings if found.severity == "error")
    return Verdict(mapping=mapping, capacity=capacity, diagnostics=(*findings, *model_warnings(shape, needs)))


def judge_all(shape: ServingShape, counts: Iterable[int], needs: Needs) -> tuple[Verdict, ...]:
    return tuple(judge(shape, mapping, needs) for gpus in counts for mapping in candidates(shape, gpus))


def _valid_on(shape: ServingShape, gpus: int, needs: Needs) -> tuple[Verdict, ...]:
    def passes_shape_rules(mapping: ParallelMapping) -> bool:
        # Most counts break the first rule, and stopping there keeps a search short.
        return not any(has_errors(check_shape(case)) for _, case in _cases(shape, mapping, needs))

    verdicts = (judge(shape, mapping, needs) for mapping in candidates(shape, gpus) if passes_shape_rules(mapping))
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
    if not verdict.valid and (others := _nearest_valid(shape, verdict.mapping.devices, needs)):
        offer = f". {either(other.mapping.label for other in others)} would work"
    general = tuple(model_warnings(shape, needs))
    return tuple(
        found.with_path(path).reworded(f"{verdict.mapping.label}: {found.message}", found.hint + offer)
        for found in verdict.diagnostics
        if found not in general
    )
