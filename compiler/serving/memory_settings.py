"""Reads the settings that change an engine's memory from its arguments."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar, get_args

from shardplan.compiler.serving.arguments import Arguments, Flag, as_amount
from shardplan.compiler.serving.engine_rules import USABLE_SHARE
from shardplan.schemas.base import GIB
from shardplan.schemas.serving import CacheDType
from shardplan.schemas.serving.shape import Part, ServingShape, WeightFormat

ALL_PARTS: tuple[Part, ...] = get_args(Part)
EXPERTS: tuple[Part, ...] = ("experts",)
LINEAR_PARTS = tuple(part for part in ALL_PARTS if part not in EXPERTS)

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class MemoryFlags:
    """An engine's flags that change its memory. A field is None if the engine has no such flag."""

    context: Flag
    """Sets the length of the longest request."""
    cache_dtype: Flag
    needs_room_for_context: bool = False
    """Whether the engine refuses to start unless the longest request fits. Other engines take shorter requests."""
    fitted_contexts: tuple[str, ...] = ()
    """Values of `context` that tell the engine to pick a length that fits."""
    units: Mapping[str, int] = field(default_factory=dict)
    """The suffixes that a length or a size may have, such as k."""
    share: Flag | None = None
    """Sets the fraction of the GPU that the weights and the KV cache may take together."""
    free_share: Flag | None = None
    """Sets the fraction of the memory left by the weights that the KV cache may take."""
    cache_bytes: Flag | None = None
    offloaded_gib: Flag | None = None
    quantization: Flag | None = None
    formats: Mapping[str, tuple[float, tuple[Part, ...]]] = field(default_factory=dict)
    """For each method that quantises a 16-bit checkpoint as it loads: bits per weight, and the parts it quantises."""
    counts: tuple[Flag, ...] = ()
    """Flags whose number the engine's rules read, such as those of the adapters' slots."""
    unmodelled: tuple[Flag, ...] = ()
    """Flags that may change memory in ways that the estimate does not model."""


@dataclass(frozen=True)
class MemorySettings:
    """The values of an engine's `MemoryFlags`, with defaults for those that are not given."""

    context: int | None = None
    """The longest request that the engine is set to take."""
    context_is_explicit: bool = False
    """Whether `context` comes from a flag and not from the model's config."""
    cache_dtype: CacheDType | None = None
    share: float = USABLE_SHARE
    free_share: float = 1
    cache_bytes: int | None = None
    offloaded_bytes: int = 0
    quantization: WeightFormat | None = None
    unread: tuple[str, ...] = ()
    """The arguments that could not be read, and that the estimate therefore ignores."""

    def usable_bytes(self, gpu_bytes: int) -> int:
        return int(gpu_bytes * self.share)

    def cache_room(self, gpu_bytes: int, weight_bytes: int) -> int:
        """The bytes that the KV cache can take on one GPU."""
        limits = [self.usable_bytes(gpu_bytes) - weight_bytes, int((gpu_bytes - weight_bytes) * self.free_share)]
        if self.cache_bytes:
            limits.append(self.cache_bytes)
        return max(0, min(limits))


def _decimal(text: str) -> float | None:
    return float(text) if re.fullmatch(r"[0-9]{1,9}(\.[0-9]*)?|\.[0-9]+", text) else None


def _fraction(text: str) -> float | None:
    value = _decimal(text)
    return value if value and value <= 1 else None


def _cache_dtype(text: str) -> CacheDType | None:
    if "fp8" in text or "int8" in text:
        return "fp8"
    return "bf16" if text in ("bf16", "bfloat16", "float16") else None


def read_memory_settings(
    flags: MemoryFlags, arguments: Arguments, shape: ServingShape, default_share: float = USABLE_SHARE
) -> MemorySettings:
    unread = [f"{flag.spellings[0]} {arguments.value(flag)}" for flag in flags.unmodelled if arguments.has(flag)]
    unread += [
        f"{flag.spellings[0]} {arguments.value(flag)}" for flag in flags.counts if arguments.number(flag, 0) is None
    ]

    def read(flag: Flag | None, parse: Callable[[str], _Value | None], neutral: tuple[str, ...] = ()) -> _Value | None:
        """None if the flag is absent or has a `neutral` value. A value that does not parse goes into `unread`."""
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

    context = read(flags.context, amount, flags.fitted_contexts)
    cache_bytes = read(flags.cache_bytes, amount)
    cache_dtype = read(flags.cache_dtype, _cache_dtype, ("auto",))
    share = 1 if cache_bytes else read(flags.share, _fraction)  # a fixed KV cache size overrides the share
    free_share = read(flags.free_share, _fraction)
    offloaded_gib = read(flags.offloaded_gib, _decimal) or 0
    # On a quantised checkpoint the flag only picks the kernels.
    quantization = shape.quantization or read(flags.quantization, weight_format, ("none", "unquant"))
    return MemorySettings(
        context=context if arguments.has(flags.context) else shape.context,
        context_is_explicit=context is not None,
        cache_dtype=cache_dtype,
        share=share or default_share,
        free_share=free_share or 1,
        cache_bytes=cache_bytes,
        offloaded_bytes=int(offloaded_gib * GIB),
        quantization=quantization,
        unread=tuple(unread),
    )
