"""Phrases that diagnostics share."""

import difflib
from collections.abc import Iterable

from shardplan.schemas.base import GIB
from shardplan.schemas.mesh import Parallel

_KIB = 2**10
_MIB = 2**20


def _listed(items: Iterable[object], conjunction: str) -> str:
    *most, last = map(str, items)
    return f"{', '.join(most)} {conjunction} {last}" if most else last


def either(options: Iterable[object]) -> str:
    """`1, 2 or 4`."""
    return _listed(options, "or")


def all_of(items: Iterable[object]) -> str:
    """`1, 2 and 4`."""
    return _listed(items, "and")


def suggest(given: str, known: Iterable[str], otherwise: str) -> str:
    """A hint that names the closest of `known`, if any is close."""
    closest = difflib.get_close_matches(given, sorted(set(known)), n=1)
    return f"did you mean {closest[0]}?" if closest else otherwise


def gib(size: int) -> str:
    """A size in GiB, or in MiB or KiB if it is small."""
    if size >= GIB / 2:
        return f"{size / GIB:.1f} GiB"
    if size >= _MIB / 2:
        return f"{size / _MIB:.1f} MiB"
    return f"{size / _KIB:.1f} KiB" if size else "0"


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def degrees_of(parallel: Parallel) -> str:
    """The degrees as a spec writes them: `{shard: 4, tensor: 2}`."""
    entries = [f"{axis}: {degree}" for axis, degree in parallel if degree > 1] or ["shard: 1"]
    return "{" + ", ".join(entries) + "}"
