"""What is kept between commands. Everything in it can be worked out again."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from platformdirs import user_cache_path
from pydantic import ValidationError

from shardplan.files.text import read_text, write_text
from shardplan.schemas.base import Frozen
from shardplan.schemas.diagnostic import ShardplanError

Record = TypeVar("Record", bound=Frozen)


def cache_folder() -> Path:
    override = os.environ.get("SHARDPLAN_CACHE")
    return Path(override) if override else user_cache_path("shardplan")


def cache_entry(kind: str, *key: str) -> Path:
    name = hashlib.sha256("\0".join(key).encode(errors="surrogatepass")).hexdigest()
    return cache_folder() / kind / f"{name}.json"


def cached(
    entry: Path,
    record: type[Record],
    work_out: Callable[[], Record],
    refresh: bool = False,
    keep_if: Callable[[Record], bool] = lambda _: True,
) -> Record:
    """A cache that cannot be read or written only costs time."""
    if not refresh:
        with suppress(ShardplanError, ValidationError):
            return record.model_validate_json(read_text(entry))
    found = work_out()
    if keep_if(found):
        with suppress(ShardplanError):
            write_text(entry, found.model_dump_json())
    return found
