"""What an engine's arguments say about its memory."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar, get_args

from shardplan.compiler.serving.arguments import Arguments, Flag, as_amount
from shardplan.schemas.base import GIB
from shardplan.schemas.serving import CacheDType
from shardplan.schemas.serving.shape import Part, ServingShape, WeightFormat

# The share of a GPU that weights and cache may take. The rest is for activations and the engine itself.
USABLE_SHARE = 0.9

ALL_PARTS: tuple[Part, ...] = get_args(Part)
EXPERTS: tuple[Part, ...] = ("experts",)
LINEAR_PARTS = tuple(part for part in ALL_PARTS if part not in EXPERTS)

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class MemoryFlags:
    """None where the engine has no such flag."""

    context: Flag
    cache_dtype: Flag
    needs_room_for_context: bool = False
    """Such an engine does not start unless one request of its length fits. The others shorten their requests."""
    fitted_contexts: tuple[str, ...] = ()
    """Values of `context` that ask for whatever fits."""
    units: Mapping[str, int] = field(default_factory=dict)
    share: Flag | None = None
    """Of the GPU, for weights and cache."""
    free_share: Flag | None = None
    """Of what the weights leave, for the cache."""
    cache_bytes: Flag | None = None
    offloaded_gib: Flag | None = None
    quantization: Flag | None = None
    formats: Mapping[str, tuple[float, tuple[Part, ...]]] = field(default_factory=dict)
    """The methods that quantise a 16-bit checkpoint as it loads: bits for a weight, and in which parts."""
    opaque: tuple[Flag, ...] = ()
    """Flags that may change memory in ways that are not followed."""


@dataclass(frozen=True)
class Memory:
    context: int | None = None
    """The longest request that the engine is set to take."""
    states_context: bool = False
    cache_dtype: CacheDType | None = None
    share: float = USABLE_SHARE
    free_share: float = 1
    cache_bytes: int | None = None
    offloaded_bytes: int = 0
    quantization: WeightFormat | None = None
    unread: tuple[str, ...] = ()
    """The arguments that the estimate goes without."""

    def usable_bytes(self, gpu_bytes: int) -> int:
        return int(gpu_bytes * self.share)

    def cache_room(self, gpu_bytes: int, weight_bytes: int) -> int:
        room = min(self.usable_bytes(gpu_bytes) - weight_bytes, int((gpu_bytes - weight_bytes) * self.free_share))
        return max(0, min(room, self.cache_bytes or room))


def _decimal(text: str) -> float | None:
    return float(text) if re.fullmatch(r"[0-9]{1,9}\.?[0-9]*|\.[0-9]+", text) else None


def _fraction(text: str) -> float | None:
    value = _decimal(text)
    return value if value and value <= 1 else None


def _cache_dtype(text: str) -> CacheDType | None:
    if "fp8" in text or "int8" in text:
        return "fp8"
    return "bf16" if text in ("bf16", "bfloat16", "float16") else None


def memory_of(flags: MemoryFlags, arguments: Arguments, shape: ServingShape) -> Memory:
    unread = [f"{flag.spellings[0]} {arguments.value(flag)}" for flag in flags.opaque if arguments.has(flag)]

    def read(flag: Flag | None, parse: Callable[[str], _Value | None], neutral: tuple[str, ...] = ()) -> _Value | None:
        if flag is None or (text := arguments.value(flag)) is None or text.lower() in neutral:
            return None
        if (value := parse(text)) is None:
            unread.append(f"{flag.spellings[0]} {text}")
        return value

    def amount(text: str) -> int | None:
        return as_amount(text, flags.units) or None

    def weight_format(name: str) -> WeightFormat | None:
        if name not in flags.formats:
            return None
        bits, parts = flags.formats[name]
        return WeightFormat(name=name, bits=bits, expert_bits=bits, output_multiple=1, input_multiple=1, parts=parts)

    context, cache_bytes = read(flags.context, amount, flags.fitted_contexts), read(flags.cache_bytes, amount)
    return Memory(
        context=context if arguments.has(flags.context) else shape.context,
        states_context=context is not None,
        cache_dtype=read(flags.cache_dtype, _cache_dtype, ("auto",)),
        share=1 if cache_bytes else read(flags.share, _fraction) or USABLE_SHARE,  # a size overrides the share
        free_share=read(flags.free_share, _fraction) or 1,
        cache_bytes=cache_bytes,
        offloaded_bytes=int((read(flags.offloaded_gib, _decimal) or 0) * GIB),
        # On a quantised checkpoint the flag only picks the kernels.
        quantization=shape.quantization or read(flags.quantization, weight_format, ("none", "unquant")),
        unread=tuple(unread),  # last: the look-ups above fill it
    )
