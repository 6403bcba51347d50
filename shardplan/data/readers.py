"""Chooses the reader for a file, by its name and its first characters. Nothing here imports torch.

The readers of `datasets` lose line numbers, and change text that looks like a date, a number or a null.
"""

import gzip
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from shardplan.data.arrow_rows import arrow_file_rows, parquet_rows
from shardplan.data.json_rows import json_lines, json_values
from shardplan.data.plain_text import document_blocks
from shardplan.data.rows import Entry, ReadOptions, bad_data
from shardplan.data.tables import table_rows

_PARQUET = (".parquet", ".pq")
_ARROW = (".arrow", ".feather")
_TEXT = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt")
_FIRST_CHARACTERS = 2**16
_JSON_ROWS = re.compile(r'\[?\s*\{\s*"')
_JSON_OVER_LINES = re.compile(r"\[|\{\s*\n")


def format_of(path: Path) -> str:
    """The suffix, or that of the file inside a `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_readable(path: Path) -> bool:
    """Whether the name says that the file is in a format with a reader."""
    return format_of(path) in _TEXT or path.suffix.lower() in (*_PARQUET, *_ARROW)


def _text_entries(path: Path, options: ReadOptions, skip: int) -> Iterator[Entry]:
    suffix = format_of(path)
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            start = file.read(_FIRST_CHARACTERS).lstrip()
            file.seek(0)
            if suffix in (".csv", ".tsv"):
                yield from table_rows(file, path, options, skip, "\t" if suffix == ".tsv" else ",")
            elif suffix == ".txt" and not _JSON_ROWS.match(start):
                yield from document_blocks(file, path, options, skip)
            elif _JSON_OVER_LINES.match(start):
                yield from json_values(file, path, options, skip)
            else:
                yield from json_lines(file, path, options, skip)
    except UnicodeDecodeError:
        raise bad_data(f"{path} is not UTF-8 text", "save it as JSONL, JSON, CSV, TSV or text in UTF-8") from None
    except (OSError, EOFError, zlib.error) as error:
        raise bad_data(f"cannot read {path}: {getattr(error, 'strerror', None) or error}", "check the file") from None


def read_entries(path: Path, options: ReadOptions, skip: int = 0) -> Iterator[Entry]:
    """An entry for each row; the first `skip` are None, and cost little. Raises if the rest cannot be read."""
    if path.suffix.lower() in _PARQUET:
        return parquet_rows(path, options, skip)
    if path.suffix.lower() in _ARROW:
        return arrow_file_rows(path, options, skip)
    return _text_entries(path, options, skip)
