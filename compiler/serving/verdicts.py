"""Judges mappings: the rules of each engine, then the memory of the device."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from shardplan.compiler.serving.arguments import Arguments
from shardplan.compiler.serving.capacity import Cache, cache_of, weight_bytes
from shardplan.compiler.serving.cuts import cuts_of
from shardplan.compiler.serving.engine import Engine, Launch
from shardplan.compiler.serving.engines import ENGINES
from shardplan.compiler.serving.memory import Memory, memory_of
from shardplan.compiler.serving.rules import Case, check_shape
from shardplan.compiler.wording import either, gib
from shardplan.schemas.codes import serving as codes
from shardplan.schemas.diagnostic import Diagnostic, Diagnostics
from shardplan.schemas.serving import DEP, TEP, TP, CacheDType, Capacity, ParallelMapping, Verdict
from shardplan.schemas.serving.shape import ServingShape

# Past this, more GPUs in one worker are no answer: more workers are.
MOST_GPUS_SEARCHED = 256


@dataclass(frozen=True)
class Needs:
    """What a mapping is judged against."""

    engine: Engine | None = None
    """None: every engine."""
    arguments: Arguments = field(default_factory=Arguments)
    """The engine's other arguments. Some change how it cuts the model, or what memory it needs."""
    replicate_kv_heads: bool = True
    memory_bytes: int | None = None
    cache_dtype: CacheDType = "bf16"
    """Unless the arguments give one."""
    context: int | None = None
    concurrency: int = 1

    @property
    def engines(self) -> tuple[Engine, ...]:
        return tuple(ENGINES.values()) if self.engine is None else (self.engine,)

    @property
    def load(self) -> str:
        return f"{self.concurrency} x {self.context} tokens" if self.context else "the weights"


def candidates(shape: ServingShape, gpus: int) -> tuple[ParallelMapping, ...]:
    if shape.experts is None:
        return (TP(devices=gpus),)
    return (TP(devices=gpus), TEP(devices=gpus), DEP(devices=gpus))


def _memory(shape: ServingShape, needs: Needs) -> Memory:
    if needs.engine is None:
        return Memory(context=shape.context, quantization=shape.quantization)
    return memory_of(needs.engine.memory_flags, needs.engine.as_flags(needs.arguments), shape)


def model_warnings(shape: ServingShape, needs: Needs) -> Iterator[Diagnostic]:
    """What holds for every mapping alike."""
    for key in shape.unknown:
        message = f"the config gives no usable {key}, so memory and the rules that need it were not checked"
        yield codes.SIZE_UNKNOWN.at("model.source", message, "add it to a copy of config.json, or check these by hand")
    if needs.memory_bytes is not None and (unread := _memory(shape, needs).unread):
        message = f"memory was estimated without {', '.join(unread)}"
        yield codes.UNREAD_SETTINGS.at("", message, "write the values out as flags, or check the memory by hand")
    if needs.context and shape.context and needs.context > shape.context:
        message = f"a context of {needs.context} is past the model's {shape.context} positions"
        yield codes.CONTEXT_TOO_LONG.at(
            "serving.context", message, "engines refuse that unless the model's RoPE scaling extends them"
        )


def _cases(shape: ServingShape, mapping: ParallelMapping, needs: Needs) -> Iterator[tuple[Engine, Case]]:
    for engine in needs.engines:
        # The edit drops the arguments that do not go with this mapping.
        arguments = engine.write(needs.arguments, Launch(mapping, "decode")) if needs.arguments.slots else Arguments()
        rules = engine.rules(arguments)
        yield engine, Case(shape, mapping, rules, cuts_of(shape, mapping, rules), needs.replicate_kv_heads)


def _merged(cases: list[tuple[Engine, Case]]) -> Iterator[Diagnostic]:
    """Each finding once, naming the engines unless it holds on all of them."""
    engines: dict[tuple[str, str], list[str]] = defaultdict(list)
    first: dict[tuple[str, str], Diagnostic] = {}
    for engine, case in cases:
        for found in check_shape(case):
            engines[found.code, found.message].append(engine.title)
            first.setdefault((found.code, found.message), found)
    for key, found in first.items():
        on = f" (on {' and '.join(engines[key])})" if len(engines[key]) < len(cases) else ""
        yield found.model_copy(update={"message": found.message + on})


def _capacity(weights: int, cache: Cache, ranks: int, memory: Memory, needs: Needs) -> Capacity:
    tokens = requests = None
    if needs.memory_bytes is not None:
        free = memory.cache_room(needs.memory_bytes, weights)
        tokens = ranks * (free // cache.per_token) if cache.per_token else None
        requests = ranks * (free // max(1, cache.of_request(needs.context))) if needs.context else None
    return Capacity(
        weight_bytes=weights,
        cache_bytes_per_token=cache.per_token,
        cache_bytes_per_request=cache.per_request,
        tokens=tokens,
        requests=requests,
    )


def _longest_request(room: int, cache: Cache, memory: Memory, needs: Needs) -> Iterator[Diagnostic]:
    """A request lives on one attention rank, so `room` is that of one GPU."""
    if memory.context is None or (needed := cache.of_request(memory.context)) <= room:
        return
    refusing = [engine for engine in needs.engines if engine.memory_flags.needs_room_for_context]
    engine = refusing[0] if refusing else needs.engines[0]
    flag = engine.memory_flags.context.spellings[0]
    message = (
        f"one request of {memory.context:,} tokens ({flag if memory.states_context else 'the default length'}) "
        f"takes {gib(needed)} of cache per GPU, and there is room for {gib(room)}, "
        f"so {engine.title} {'will not start' if refusing else 'will take only shorter ones'}"
    )
    fitting = max(0, room - cache.per_request) // cache.per_token if cache.per_token else 0
    hint = "use more GPUs or an fp8 cache" + (f", or set {flag} below {fitting}" if fitting else "")
    is_certain = refusing and memory.states_context and not memory.unread
    yield (codes.CACHE_DOES_NOT_FIT if is_certain else codes.LONGEST_REQUEST).at("", message, hint)


def _memory_findings(capacity: Capacity, cache: Cache, memory: Memory, needs: Needs) -> Iterator[Diagnostic]:
    if needs.memory_bytes is None:
        return
    usable, room = memory.usable_bytes(needs.memory_bytes), memory.cache_room(needs.memory_bytes, capacity.weight_bytes)
    if capacity.weight_bytes >= usable:
        message = (
            f"the weights take {gib(capacity.weight_bytes)} per GPU, "
            f"and {gib(usable)} of its {gib(needs.memory_bytes)} is usable"
        )
        yield codes.WEIGHTS_DO_NOT_FIT.at("", message, "use more GPUs, larger ones or a quantised checkpoint")
    elif memory.cache_bytes and memory.cache_bytes > room:
        message = f"the cache is set to {gib(memory.cache_bytes)} per GPU, and the weights leave {gib(room)}"
        yield codes.CACHE_DOES_NOT_FIT.at("", message, "set a smaller cache, or use more GPUs")
    elif capacity.requests is not None and capacity.requests < needs.concurrency:
        message = f"the cache holds {capacity.requests} requests of {needs.context} tokens, not {needs.concurrency}"
        yield codes.CACHE_DOES_NOT_FIT.at("", message, "use more GPUs, more workers or an fp8 cache")
    else:
        yield from _longest_request(room, cache, memory, needs)


def _errors(diagnostics: Iterable[Diagnostic]) -> Diagnostics:
    return tuple(found for found in diagnostics if found.severity == "error")


def judge(shape: ServingShape, mapping: ParallelMapping, needs: Needs) -> Verdict:
    cases = list(_cases(shape, mapping, needs))
    findings = tuple(_merged(cases))
    capacity = None
    if not _errors(findings) and not shape.unknown:
        memory = _memory(shape, needs)
        loaded = shape.model_copy(update={"quantization": memory.quantization})
        weights = max(weight_bytes(loaded, case.cuts, case.rules.redundant_experts) for _, case in cases)
        cache = cache_of(shape, mapping.tensor_size, memory.cache_dtype or needs.cache_dtype)
        capacity = _capacity(max(0, weights - memory.offloaded_bytes), cache, mapping.attention_dp_size, memory, needs)
        findings += tuple(_memory_findings(capacity, cache, memory, needs))
    diagnostics = (*(_errors(findings) or findings), *model_warnings(shape, needs))
    return Verdict(mapping=mapping, capacity=capacity, diagnostics=diagnostics)


def judge_all(shape: ServingShape, counts: Iterable[int], needs: Needs) -> tuple[Verdict, ...]:
    return tuple(judge(shape, mapping, needs) for gpus in counts for mapping in candidates(shape, gpus))


def _valid_on(shape: ServingShape, gpus: int, needs: Needs) -> tuple[Verdict, ...]:
    def keeps_rules(mapping: ParallelMapping) -> bool:
        # Most counts break the first rule, and stopping there keeps a search short.
        cases = _cases(shape, mapping, needs)
        return all(found.severity != "error" for _, case in cases for found in check_shape(case))

    verdicts = (judge(shape, mapping, needs) for mapping in candidates(shape, gpus) if keeps_rules(mapping))
    return tuple(verdict for verdict in verdicts if verdict.valid)


def _first_valid(shape: ServingShape, counts: Iterable[int], needs: Needs) -> tuple[Verdict, ...]:
    return next((valid for gpus in counts if (valid := _valid_on(shape, gpus, needs))), ())


def smallest(shape: ServingShape, needs: Needs) -> tuple[Verdict, ...]:
    """The valid mappings of the lowest GPU count that has any."""
    return _first_valid(shape, range(1, MOST_GPUS_SEARCHED + 1), needs)


def diagnostics_for(shape: ServingShape, verdict: Verdict, needs: Needs, path: str) -> Diagnostics:
    """The findings about a mapping that the user chose. Errors offer the nearest valid ones."""
    gpus, label = verdict.mapping.devices, verdict.mapping.label
    others: tuple[Verdict, ...] = ()
    if not verdict.valid:
        others = _valid_on(shape, gpus, needs) or (
            *_first_valid(shape, range(gpus - 1, 0, -1), needs),
            *_first_valid(shape, range(gpus + 1, MOST_GPUS_SEARCHED + 1), needs),
        )
    offer = f". {either(other.mapping.label for other in others)} would work" if others else ""
    general = tuple(model_warnings(shape, needs))
    return tuple(
        found.model_copy(update={"path": path, "message": f"{label}: {found.message}", "hint": found.hint + offer})
        for found in verdict.diagnostics
        if found not in general
    )
