"""Which card is emulated."""

import os
from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

GIB = 2**30


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    total_bytes: int
    taken_bytes: int = 0
    """By other processes."""


CARDS = {
    "t4": Card("Tesla T4", (7, 5), 15 * GIB),
    "a100": Card("NVIDIA A100", (8, 0), 80 * GIB),
    "h100": Card("NVIDIA H100", (9, 0), 80 * GIB),
    "b200": Card("NVIDIA B200", (10, 0), 179 * GIB),
}
_state = {"card": CARDS[os.environ.get("EMULATED_GPU") or "h100"]}


def current():
    return _state["card"]


@contextmanager
def using(name, **changes):
    with patch.dict(_state, card=CARDS[name]._replace(**changes)):
        yield


def require(condition, message):
    """An input rule of a real kernel."""
    if not condition:
        raise RuntimeError(message)
