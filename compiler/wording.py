"""Phrases that diagnostics share."""

import difflib
from collections.abc import Iterable

from shardplan.schemas.base import GIB


def either(options: Iterable[object]) -> str:
    """`1, 2 or 4`."""
    *most, last = map(str, options)
    return f"{', '.join(most)} or {last}" if most else last


def suggest(given: str, known: Iterable[str], otherwise: str) -> str:
    """A hint that names the closest of `known`, if any is close."""
    closest = difflib.get_close_matches(given, sorted(set(known)), n=1)
    return f"did you mean {closest[0]}?" if closest else otherwise


def gib(size: int) -> str:
    return f"{size / GIB:.1f} GiB"
