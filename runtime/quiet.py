"""Silences other libraries for a while, and then restores the caller's settings."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers.utils.logging import set_tqdm_hook


@contextmanager
def quiet_logger(name: str, level: int = logging.CRITICAL) -> Iterator[None]:
    logger = logging.getLogger(name)
    callers_level = logger.level
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.setLevel(callers_level)


@contextmanager
def muted_logger(name: str) -> Iterator[None]:
    """For one logger without its children. It is much quicker than setting a level, which visits every logger."""
    logger = logging.getLogger(name)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def _hidden_bar(make_bar: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return make_bar(*arguments, **options | {"disable": True})


@contextmanager
def quietly() -> Iterator[None]:
    """For running a copy of the user's model. transformers warns of much in a shrunken config that is not theirs."""
    callers_hook = set_tqdm_hook(_hidden_bar)
    try:
        with quiet_logger("transformers"), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        set_tqdm_hook(callers_hook)
