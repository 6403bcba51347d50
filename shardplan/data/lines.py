"""Reads a text file a line at a time, with a limit on the memory that one row can take."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TextIO

from shardplan.data.rows import bad_data
from shardplan.schemas.diagnostic import ShardplanError

MAX_ROW_CHARACTERS = 2**26


def too_long(place: str) -> ShardplanError:
    return bad_data(f"{place} is past the limit of {MAX_ROW_CHARACTERS:,} characters in a row", "split it")


def read_lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, MAX_ROW_CHARACTERS + 1), ""), start=1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_long(f"{path}, line {number}")
        yield line
