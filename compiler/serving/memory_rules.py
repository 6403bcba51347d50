"""The rules of memory: whether the weights and the KV cache fit on a GPU."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import chain

from shardplan.compiler.serving.footprints import GpuFootprint
from shardplan.compiler.serving.needs import Needs
from shardplan.compiler.wording import gib
from shardplan.schemas.codes import serving as codes
from shardplan.schemas.diagnostic import Diagnostic
from shardplan.schemas.serving import Capacity


def _weights(gpu: GpuFootprint, gpu_bytes: int) -> Iterator[Diagnostic]:
    usable, room, asked = gpu.settings.usable_bytes(gpu_bytes), gpu.room(gpu_bytes), gpu.settings.cache_bytes
    if gpu.loaded_bytes >= usable:
        slots = f" and the adapters' slots {gib(gpu.adapter_bytes)}" if gpu.adapter_bytes else ""
        message = (
            f"out of memory: the weights take {gib(gpu.weight_bytes)}{slots} per GPU, "
            f"and {gib(usable)} of its {gib(gpu_bytes)} is usable"
        )
        hint = "use more GPUs, larger ones or a quantised checkpoint"
        if gpu.weight_bytes < usable:
            hint = "use fewer slots, merge the adapter or use more GPUs"
        yield codes.WEIGHTS_DO_NOT_FIT.at("", message, hint)
    elif asked and asked > room:
        message = f"the KV cache is set to {gib(asked)} per GPU, and the weights leave {gib(room)}"
        yield codes.CACHE_DOES_NOT_FIT.at("", message, "set a smaller KV cache, or use more GPUs")


def _load(capacity: Capacity, needs: Needs) -> Iterator[Diagnostic]:
    if capacity.requests is not None and capacity.requests < needs.concurrency:
        message = f"the KV cache holds {capacity.requests} requests of {needs.context} tokens, not {needs.concurrency}"
        yield codes.CACHE_DOES_NOT_FIT.at("", message, "use more GPUs, more workers or an fp8 KV cache")


def _fitting_length(gpu: GpuFootprint, gpu_bytes: int, longest: int) -> int:
    return bisect_right(range(1, min(longest, 2**62) + 1), gpu.room(gpu_bytes), key=gpu.cache.request_bytes)


def _longest_request(gpus: Sequence[GpuFootprint], gpu_bytes: int) -> Iterator[Diagnostic]:
    """Checks that the longest request fits in the KV cache of one GPU. It cannot span attention ranks."""
    if (longest := gpus[0].settings.context) is None:
        return
    short = [gpu for gpu in gpus if gpu.cache.request_bytes(longest) > gpu.room(gpu_bytes)]
    if not short:
        return
    refusing = [gpu for gpu in short if gpu.engine.memory_flags.needs_room_for_context]
    gpu = min(refusing or short, key=lambda each: _fitting_length(each, gpu_bytes, longest))
    flag = gpu.engine.memory_flags.context.spellings[0]
    origin = flag if gpu.settings.context_is_explicit else "the default length"
    effect = "will not start" if refusing else "will take only shorter ones"
    message = (
        f"one request of {longest:,} tokens ({origin}) takes {gib(gpu.cache.request_bytes(longest))} of KV cache "
        f"per GPU, and there is room for {gib(gpu.room(gpu_bytes))}, so {gpu.engine.title} {effect}"
    )
    hint = "use more GPUs or an fp8 KV cache"
    if fitting := _fitting_length(gpu, gpu_bytes, longest):
        hint += f", or set {flag} below {fitting}"
    if refusing and gpu.settings.context_is_explicit and not gpu.settings.unread:
        yield codes.CACHE_DOES_NOT_FIT.at("", message, hint)
    else:
        yield codes.LONGEST_REQUEST.at("", message, hint)


def check_memory(capacity: Capacity, gpus: Sequence[GpuFootprint], needs: Needs) -> Diagnostic | None:
    """The first thing that does not fit, on any engine and in any stage."""
    if (gpu_bytes := needs.memory_bytes) is None:
        return None
    heaviest_first = sorted(gpus, key=lambda gpu: -gpu.loaded_bytes)
    weights = (found for gpu in heaviest_first for found in _weights(gpu, gpu_bytes))
    return next(chain(weights, _load(capacity, needs), _longest_request(gpus, gpu_bytes)), None)
