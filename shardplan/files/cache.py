"""What is kept between commands. Everything in it can be worked out again."""

import hashlib
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypeVar

from platformdirs import user_cache_path
from pydantic import ValidationError

from shardplan.files.text import read_text, write_text
from shardplan.schemas.base import Frozen
from shardplan.schemas.diagnostic import ShardplanError

Record = TypeVar("Record", bound=Frozen)
_SECONDS_FOR_ANOTHER_PROCESS = 60


def cache_folder() -> Path:
    override = os.environ.get("SHARDPLAN_CACHE")
    return Path(override) if override else user_cache_path("shardplan")


def cache_entry(kind: str, *key: str) -> Path:
    name = hashlib.sha256("\0".join(key).encode(errors="surrogatepass")).hexdigest()
    return cache_folder() / kind / f"{name}.json"


def _stored(entry: Path, record: type[Record]) -> Record | None:
    with suppress(ShardplanError, ValidationError):
        return record.model_validate_json(read_text(entry))
    return None


def cached(
    entry: Path,
    record: type[Record],
    work_out: Callable[[], Record],
    refresh: bool = False,
    keep_if: Callable[[Record], bool] = lambda _: True,
) -> Record:
    """A cache that cannot be read or written only costs time."""
    if not refresh and (found := _stored(entry, record)):
        return found
    from filelock import FileLock  # which a warm `check` need not wait for

    with ExitStack() as stack:
        # The ranks of a node all ask at once, and one can work for the others.
        with suppress(OSError, NotImplementedError):
            stack.enter_context(FileLock(entry.with_suffix(".lock"), timeout=_SECONDS_FOR_ANOTHER_PROCESS))
        if not refresh and (found := _stored(entry, record)):
            return found
        found = work_out()
        if keep_if(found):
            with suppress(ShardplanError):
                write_text(entry, found.model_dump_json())
        return found
