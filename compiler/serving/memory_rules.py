"""The rules of memory: whether the weights and the KV cache fit on a GPU."""

from collections.abc import Iterator

from shardplan.compiler.serving.capacity import KVCache
from shardplan.compiler.serving.memory_settings import MemorySettings
from shardplan.compiler.serving.needs import Needs
from shardplan.compiler.wording import gib
from shardplan.schemas.codes import serving as codes
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.serving import Capacity


def _longest_request(room: int, cache: KVCache, settings: MemorySettings, needs: Needs) -> Iterator[Diagnostic]:
    """Checks that the longest request fits in `room`, the KV cache of one GPU. It cannot span attention ranks."""
    if settings.context is None:
        return
    needed = cache.request_bytes(settings.context)
    if needed <= room:
        return
    refusing = [engine for engine in needs.engines if engine.memory_flags.needs_room_for_context]
    engine = refusing[0] if refusing else needs.engines[0]
    flag = engine.memory_flags.context.spellings[0]
    origin = flag if settings.context_is_explicit else "the default length"
    effect = "will not start" if refusing else "will take only shorter ones"
    message = (
        f"one request of {settings.context:,} tokens ({origin}) takes {gib(needed)} of KV cache per GPU, "
        f"and there is room for {gib(room)}, so {engine.title} {effect}"
    )
    hint = "use more GPUs or an fp8 KV cache"
    if cache.per_token and (fitting := (room - cache.per_request) // cache.per_token) > 0:
        hint += f", or set {flag} below {fitting}"
    if refusing and settings.context_is_explicit and not settings.unread:
        yield codes.CACHE_DOES_NOT_FIT.at("", message, hint)
    else:
        yield codes.LONGEST_REQUEST.at("", message, hint)


def check_memory(capacity: Capacity, cache: KVCache, settings: MemorySettings, needs: Needs) -> Iterator[Diagnostic]:
    if needs.memory_bytes is None:
        return
    usable = settings.usable_bytes(needs.memory_bytes)
    room = settings.cache_room(needs.memory_bytes, capacity.weight_bytes)
    if capacity.weight_bytes >= usable:
        message = (
            f"out of memory: the weights take {gib(capacity.weight_bytes)} per GPU, "
            f"and {gib(usable)} of its {gib(needs.memory_bytes)} is usable"
        )
        yield codes.WEIGHTS_DO_NOT_FIT.at("", message, "use more GPUs, larger ones or a quantised checkpoint")
    elif settings.cache_bytes and settings.cache_bytes > room:
        message = f"the KV cache is set to {gib(settings.cache_bytes)} per GPU, and the weights leave {gib(room)}"
        yield codes.CACHE_DOES_NOT_FIT.at("", message, "set a smaller KV cache, or use more GPUs")
    elif capacity.requests is not None and capacity.requests < needs.concurrency:
        message = f"the KV cache holds {capacity.requests} requests of {needs.context} tokens, not {needs.concurrency}"
        yield codes.CACHE_DOES_NOT_FIT.at("", message, "use more GPUs, more workers or an fp8 KV cache")
    else:
        yield from _longest_request(room, cache, settings, needs)
